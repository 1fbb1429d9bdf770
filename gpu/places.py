"""Where a column's items are, or how they are made."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Pattern = Literal["iota", "ones", "random"]


class Stored(Struct, frozen=True, tag=True, array_like=True):
    """Bytes in the arena or in one of a job's files: these offsets and sizes, one after another."""

    extents: tuple[tuple[int, int], ...]
    file: int | None = None

    @classmethod
    def at(cls, offset: int, size: int, file: int | None = None) -> "Stored":
        return cls(((offset, size),), file)

    @property
    def size(self) -> int:
        return sum(size for _, size in self.extents)

    def part(self, start: int, stop: int, item_bytes: int = 1) -> "Stored":
        start, stop = start * item_bytes, stop * item_bytes
        found = []
        for offset, size in self.extents:
            if start < size and stop > max(start, 0):
                found.append((offset + max(start, 0), min(stop, size) - max(start, 0)))
            start, stop = start - size, stop - size
        return Stored(tuple(found), self.file)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Each extent's offset and size, and the bytes before it."""
        before = 0
        for offset, size in self.extents:
            yield offset, size, before
            before += size


class Generated(Struct, frozen=True, tag=True, array_like=True):
    """Items that are a function of their number; see gpu/generation.py."""

    pattern: Pattern
    seed: int = 0
    first: int = 0
    period: int = 0  # if set, the numbers start again after this many

    def part(self, start: int, stop: int, item_bytes: int = 1) -> "Generated":
        return replace(self, first=self.first + start)


Source = Stored | Generated


def packed(sizes: list[int], offset: int, file: int | None = None) -> list[Stored]:
    """Places of these sizes, one after another."""
    places = []
    for size in sizes:
        places.append(Stored(((offset, size),), file))
        offset += size
    return places
