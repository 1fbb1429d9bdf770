"""bfloat16, the upper half of a float32, for which NumPy has no type. `bfloat16.cuh` rounds alike on the card."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy reads this spelling as float16, and never writes it. So code that only moves items needs no change, and code
# that looks at their values goes through the functions below. `numpy.dtype(BFLOAT16).str` loses the difference.
BFLOAT16 = "|f2"


def values_of(items: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The items in a type that NumPy computes with."""
    return (items.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if dtype == BFLOAT16 else items


def rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """As `values.astype(dtype)`."""
    if dtype != BFLOAT16:
        return values.astype(dtype, copy=False)
    # To the odd one of the two nearest float32, so that the second rounding sees no false tie.
    with np.errstate(over="ignore", invalid="ignore"):
        near = values.astype(np.float32)
        bits = (near.view(np.uint32) - (abs(near) > abs(values))) | (near != values)
        bits = np.where(np.isnan(near), np.uint32(0x7FC0), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return bits.astype(np.uint16).view(np.float16)


def float_bits(value: float, dtype: str) -> int:
    """Of a little-endian item."""
    return int.from_bytes(rounded(np.array([value]), dtype.replace(">", "<")).tobytes(), "little")
