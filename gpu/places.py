"""Where a column's items are, or how they are made."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Pattern = Literal["iota", "ones", "random"]


class Extents(Struct, frozen=True, tag=True, array_like=True):
    """Bytes in the arena or in one of a job's files: these offsets and sizes, one after another."""

    extents: tuple[tuple[int, int], ...]
    file: int | None = None
    is_resident: bool = False  # the offsets are addresses in the back end's own memory instead

    @classmethod
    def at(cls, offset: int, size: int, file: int | None = None) -> "Extents":
        return cls(((offset, size),), file)

    @classmethod
    def resident(cls, address: int, size: int) -> "Extents":
        return cls(((address, size),), None, True)

    @property
    def address(self) -> int:
        """Of a resident slot."""
        assert self.is_resident
        return self.extents[0][0]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.extents)

    def part(self, start: int, stop: int, item_bytes: int = 1) -> "Extents":
        start, stop = start * item_bytes, stop * item_bytes
        if self.is_resident:
            return Extents.resident(self.address + start, stop - start)
        found = []
        for offset, size in self.extents:
            if start < size and stop > max(start, 0):
                found.append((offset + max(start, 0), min(stop, size) - max(start, 0)))
            start, stop = start - size, stop - size
        return Extents(tuple(found), self.file)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Each extent's offset and size, and the bytes before it."""
        before = 0
        for offset, size in self.extents:
            yield offset, size, before
            before += size

    @property
    def span(self) -> "Extents":
        """From the first of its bytes to the last, with whatever lies between them."""
        first = min((offset for offset, _ in self.extents), default=0)
        last = max((offset + size for offset, size in self.extents), default=0)
        return replace(self, extents=((first, last - first),))

    def locator(self) -> Callable[[NDArray[np.int64]], NDArray[np.int64]]:
        """From positions among its bytes to positions in its `span`."""
        if len(self.extents) < 2:
            return lambda positions: positions
        offsets, _, befores = np.array(list(self.runs())).T
        shifts, edges = offsets - offsets.min() - befores, befores[1:].copy()
        return lambda positions: positions + shifts[edges.searchsorted(positions, "right")]


class Generated(Struct, frozen=True, tag=True, array_like=True):
    """Items that are a function of their number; see gpu/generation.py."""

    pattern: Pattern
    dtype: str
    seed: int = 0
    first: int = 0
    period: int = 0  # if set, the numbers start again after this many

    @property
    def address(self) -> int:
        raise TypeError("generated items lie nowhere until they are copied to a slot")

    def part(self, start: int, stop: int, item_bytes: int = 1) -> "Generated":
        return replace(self, first=self.first + start)


Source = Extents | Generated


def packed(sizes: list[int], offset: int, file: int | None = None) -> list[Extents]:
    """Places of these sizes, one after another."""
    places = []
    for size in sizes:
        places.append(Extents(((offset, size),), file))
        offset += size
    return places
