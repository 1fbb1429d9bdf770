"""The arithmetic of sorted runs and their samples; see gpu/spill/merge.py."""

from math import cbrt, ceil
from typing import NamedTuple

from gpu.memory.units import ceil_div

# Margins take a sixteenth of a piece where the samples allow it, and never more than half.
_ITEMS_PER_MARGIN_ITEM = 16
_ITEMS_PER_SAMPLE = 4


class Runs(NamedTuple):
    number: int
    length: int  # of all but the last, which may be shorter
    items: int
    stride: int  # between samples

    @classmethod
    def of(cls, row_length: int, wanted: int, capacity: int) -> "Runs":
        """No run needs more than the `wanted` first items of the row."""
        number, length = ceil_div(row_length, capacity), min(capacity, wanted)
        items = (number - 1) * length + min(length, row_length - (number - 1) * capacity)
        finest = ceil_div(length, capacity // _ITEMS_PER_SAMPLE // number)
        return cls(number, length, items, max(finest, capacity // (2 * _ITEMS_PER_MARGIN_ITEM * (number + 1))))

    @property
    def samples_per_run(self) -> int:
        return ceil_div(self.length, self.stride)

    @property
    def samples(self) -> int:
        whole = self.number - 1
        return whole * self.samples_per_run + ceil_div(self.items - whole * self.length, self.stride)

    @property
    def margin(self) -> int:
        """The most items that a piece holds besides those that it is for."""
        return 2 * (self.number + 1) * self.stride


def least_capacity(row_length: int) -> int:
    """With smaller pieces, the samples and the margins could not both fit one."""
    return 3 * ceil(cbrt(row_length) ** 2) + 256


def most_samples(row_length: int, capacity: int) -> int:
    """For any row up to this length."""
    number = ceil_div(row_length, capacity)
    return min(capacity // _ITEMS_PER_SAMPLE, number * (4 * _ITEMS_PER_MARGIN_ITEM * (number + 1) + 1))
