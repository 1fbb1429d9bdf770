"""Evenly spaced positions along an axis: a slice, once the axis's length is known."""

from typing import NamedTuple

from gpu.memory.units import ceil_div


class Window(NamedTuple):
    start: int
    length: int
    step: int = 1

    @classmethod
    def of(cls, positions: range) -> "Window":
        return cls(positions.start if positions else 0, len(positions), positions.step if len(positions) > 1 else 1)

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.length * self.step, self.step)

    @property
    def as_slice(self) -> slice:
        stop = self.start + self.length * self.step
        return slice(self.start, None if stop < 0 else stop, self.step)

    @property
    def span(self) -> range:
        """From its lowest position to its highest."""
        ends = self.start, self.start + (self.length - 1) * self.step
        return range(min(ends), max(ends) + 1) if self.length else range(0)

    def within(self, start: int, stop: int, origin: int) -> tuple["Window", int]:
        """Its positions in [start, stop), counted from `origin`, and how many of its own come before those."""
        near, far = (start, stop) if self.step > 0 else (stop - 1, start - 1)
        first, last = (min(max(ceil_div(edge - self.start, self.step), 0), self.length) for edge in (near, far))
        inside = self.positions[first:last]
        return Window.of(range(inside.start - origin, inside.stop - origin, inside.step)), first
