"""The tasks around a scan that counts items, fills gaps, or gives only totals."""

from functools import cached_property
from typing import Self

from msgspec.structs import replace

from gpu.memory.units import ceil_div
from gpu.tasks.base import INDEX, MASK, BaseTask, Slot, little_endian
from gpu.tasks.ordered import StridedTask


class _ItemTask(BaseTask, frozen=True, kw_only=True):
    """It reads a column in either byte order, and its null mask if it is `nullable`."""

    dtype: str
    count: int
    nullable: bool = False

    @cached_property
    def column(self) -> tuple[Slot, ...]:
        return Slot(self.dtype, self.count), *[Slot(MASK, self.count)] * self.nullable

    def fitted(self, reads: tuple[Slot, ...]) -> Self:
        return replace(self, count=reads[0].length)

    def scaled(self, by: int, over: int) -> Self:
        return replace(self, count=ceil_div(self.count * by, over))


class MarkPresent(_ItemTask, frozen=True, kw_only=True, tag=True):
    """Whether each item is neither null nor NaT.

    With `absent`, it gives each item's position instead, and that number for those and for NaN.
    """

    absent: int | None = None

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return self.column

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return (Slot(MASK if self.absent is None else INDEX, self.count),)


class Take(_ItemTask, frozen=True, kw_only=True, tag=True):
    """The items at the positions that it reads last, little-endian. One outside gives `filler`, and a null."""

    filler: int  # an item's bits

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return self.column[0], Slot(INDEX, self.count)

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return Slot(little_endian(self.dtype), self.count), *self.column[1:]


class RowEnds(StridedTask, frozen=True, kw_only=True, tag=True):
    """The last item of each row of one column, which is little-endian and in C order."""

    first: bool = False  # the first item instead
    filler: int  # the bits of an empty row's result

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return (Slot(self.columns[0], self.rows),)
