"""A set of byte ranges, kept sorted and merged."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

Span = tuple[int, int]


def aligned(offset: int) -> int:
    """Up to the next multiple of 64, which suits the items of any format."""
    return offset + -offset % 64


class Spans:
    def __init__(self, *spans: Span) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self.size = 0
        for span in spans:
            self.add(*span)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._starts, self._stops, strict=True)

    def add(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        first, last = bisect_left(self._stops, start), bisect_right(self._starts, stop)
        if first < last:
            self.size -= sum(self._stops[first:last]) - sum(self._starts[first:last])
            start, stop = min(start, self._starts[first]), max(stop, self._stops[last - 1])
        self._starts[first:last], self._stops[first:last] = [start], [stop]
        self.size += stop - start

    def remove(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        self.add(start, stop)
        position = bisect_right(self._stops, start)
        low, high = self._starts.pop(position), self._stops.pop(position)
        for left, right in ((stop, high), (low, start)):
            if left < right:
                self._starts.insert(position, left)
                self._stops.insert(position, right)
        self.size -= stop - start

    def within(self, start: int, stop: int) -> list[Span]:
        """The parts of a range that are in the set."""
        positions = range(bisect_right(self._stops, start), bisect_left(self._starts, stop)) if start < stop else ()
        return [(max(start, self._starts[at]), min(stop, self._stops[at])) for at in positions]

    def gaps(self, start: int, stop: int) -> list[Span]:
        """The parts of a range that are not in the set."""
        found = []
        for position in range(bisect_right(self._stops, start), bisect_left(self._starts, stop)):
            if start < self._starts[position]:
                found.append((start, self._starts[position]))
            start = self._stops[position]
        return [*found, (start, stop)] if start < stop else found

    def first_fit(self, size: int) -> int | None:
        return next((start for start, stop in self if stop - start >= size), None)

    def highest(self, size: int) -> list[Span]:
        """At most `size` bytes from the top of the set."""
        found = []
        for start, stop in reversed(list(self)):
            if size <= 0:
                break
            found.append((max(start, stop - size), stop))
            size -= stop - start
        return found
