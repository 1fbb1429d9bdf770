"""Makes and checks very large arrays a slice at a time, on the card if there is one."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

_SLICE_ITEMS = 1 << 26


@cache
def library() -> Any:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except Exception:  # CuPy has many ways to say that there is no card
        return np
    return cupy


def slices(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _SLICE_ITEMS, count)) for start in range(0, count, _SLICE_ITEMS))


def scrambled(numbers: Any) -> Any:
    """SplitMix64's words of these numbers, for seed 0. No two are equal."""
    words = (numbers.astype("u8") + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def copy_to_host(target: Any, items: Any) -> None:
    if library() is np:
        target[:] = items
    else:
        items.get(out=target)


class PairCheck:
    """Whether slices of keys and their original positions are, in turn, the stable sort of `count` items.

    Pairs that rise strictly are distinct, so `count` of them with positions below `count` are all there are.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._seen = 0
        self._last = (-1, -1)
        self._holds = True

    def add(self, keys: Any, positions: Any) -> None:
        rising = (keys[1:] > keys[:-1]) | ((keys[1:] == keys[:-1]) & (positions[1:] > positions[:-1]))
        in_range = int(positions.min()) >= 0 and int(positions.max()) < self._count
        self._holds &= bool(rising.all()) and in_range and (int(keys[0]), int(positions[0])) > self._last
        self._last = int(keys[-1]), int(positions[-1])
        self._seen += keys.size

    def passed(self) -> bool:
        return self._holds and self._seen == self._count
