"""The order of keys, as a map from their bits to unsigned integers.

The constants are worked out here once. `KeyOrder.encode` applies them with NumPy, and
`key_order.cuh` on the card. Only integer arithmetic is used, so subnormals stay distinct.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu.bfloat16 import float_bits
from gpu.tasks import SortKey


class KeyOrder(NamedTuple):
    width: int
    is_float: bool
    ceiling: int  # larger magnitudes are all one value: NaN for floats, true for bools
    negator: int  # an integer becomes the larger of itself and this multiple: -1 gives its magnitude
    mask: int  # the bits that count
    flip: int  # exclusive-or: puts negative integers first, and reverses a descending sort
    bias: int  # added modulo 2^64: carries NaT from one end to the other

    @property
    def words(self) -> tuple[int, ...]:
        """The fields of the kernels' `KeyOrder`."""
        return self[2:]

    def encode(self, bits: NDArray[Any]) -> NDArray[Any]:
        word = np.dtype(f"u{self.width}").type
        sign = word(1 << (8 * self.width - 1))
        bits = bits & word(self.mask)
        if self.is_float:
            magnitude = bits & ~sign
            codes: NDArray[Any] = np.where(bits > sign, ~bits, magnitude | sign)
            codes[magnitude > self.ceiling] = sign | word(self.ceiling | self.ceiling >> 1)
        elif self.negator != 1:
            codes = np.where(bits >= sign, -bits, bits)
        else:
            codes = np.minimum(bits, word(self.ceiling))
        codes ^= word(self.flip)
        codes += word(self.bias)
        return codes


@lru_cache(maxsize=1024)
def key_order(dtype: str, key: SortKey) -> KeyOrder:
    kind, width = np.dtype(dtype).kind, np.dtype(dtype).itemsize
    ones = (1 << 8 * width) - 1
    sign = ones // 2 + 1
    ceiling, negator, mask, flip, bias = ones, 1, ones, ones if key.descending else 0, 0
    if key.bits:
        mask = (1 << key.bits[1]) - (1 << key.bits[0])
    if kind == "f":
        ceiling = float_bits(np.inf, dtype)
        mask = sign - 1 if key.by_magnitude else ones
    elif kind == "b":
        ceiling = 1
    elif kind in "imM" and key.by_magnitude:
        negator = ones
    elif kind in "imM":
        flip ^= sign
    # NaT is the smallest int64, and so has the largest magnitude.
    if kind in "mM" and key.by_magnitude and key.nulls_first != key.descending:
        bias = sign
    elif kind in "mM" and not key.by_magnitude and key.nulls_first == key.descending:
        bias = 1 if key.descending else ones
    return KeyOrder(width, kind == "f", ceiling, negator, mask, flip, bias)
