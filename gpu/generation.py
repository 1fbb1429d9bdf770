"""Generated items, with NumPy. `generate.cu` makes the same bits on the card, and users rely on them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.bfloat16 import BFLOAT16, rounded
from gpu.places import Generated

MOST_ITEMS = 2**48

_CHUNK = 1 << 13
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def fill(items: NDArray[Any], source: Generated) -> None:
    """`items` is flat, and may be of any type of the same width."""
    for start in range(0, items.size, _CHUNK):
        part = items[start : start + _CHUNK].view(source.dtype)
        numbers = np.arange(part.size, dtype=np.uint64) + np.uint64(source.first + start)
        if source.period:
            numbers %= np.uint64(source.period)
        with np.errstate(over="ignore"):
            part[:] = _items(numbers, source)


def random_bits(dtype: str) -> int:
    """Of an integer, or of a float's significand."""
    if dtype[1] == "f":
        return 8 if dtype == BFLOAT16 else int(np.finfo(dtype).nmant) + 1
    return 1 if dtype[1] == "b" else 8 * np.dtype(dtype).itemsize


def _items(numbers: NDArray[np.uint64], source: Generated) -> NDArray[Any]:
    dtype = np.dtype(source.dtype)
    if source.pattern == "random":
        words = _mix(np.uint64(source.seed) + (numbers + np.uint64(1)) * _GOLDEN)
        bits = random_bits(source.dtype)
        numbers = words >> np.uint64(64 - bits)
        if dtype.kind == "f":
            return rounded(numbers * 2.0**-bits, source.dtype)
    elif source.pattern == "ones":
        numbers = np.ones_like(numbers)
    if dtype.kind == "f":
        return rounded(numbers.astype(np.float64), source.dtype)
    if dtype.kind == "b":
        numbers &= np.uint64(1)
    return numbers.astype(f"u{dtype.itemsize}").view(dtype)
