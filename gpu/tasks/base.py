"""Slots, their types, and what all tasks have in common."""

from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpu.bfloat16 import float_bits
from gpu.memory.units import ceil_div
from gpu.window import Window

INDEX = "<i8"
MASK = "|b1"
BYTE = "|u1"
RANK = "<u4"


@lru_cache(maxsize=1024)
def width(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def little_endian(dtype: str) -> str:
    return dtype.replace(">", "<")


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned type with the same size and byte order."""
    return np.dtype(f"{dtype.str[0]}u{dtype.itemsize}")


def missing_bits(dtype: str) -> int:
    """Of NaN or NaT, and 0 for a type that has neither."""
    return float_bits(np.nan, dtype) if dtype[1] == "f" else 1 << 63 if dtype[1] in "mM" else 0


class Slot(NamedTuple):
    """A flat column of items."""

    dtype: str
    length: int  # the greatest that it can have, until it has been written

    @property
    def size(self) -> int:
        return self.length * width(self.dtype)


class BaseTask(Struct, frozen=True, kw_only=True, dict=True, cache_hash=True):
    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return ()

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return ()

    @cached_property
    def is_empty(self) -> bool:
        return not any(slot.length for slot in self.writes)

    @property
    def leaner(self) -> Self:
        """The same results in less memory, if there is such a way."""
        return self


class BaseRowTask(BaseTask, frozen=True, kw_only=True):
    """Works along `axis`; or, with none, on the items in C order, as one row or as ragged ones.

    It reads columns of one length, and then the boundaries of ragged rows.
    """

    columns: tuple[str, ...]
    shape: tuple[int, ...]
    fortran: bool = False  # of the input; results are in C order
    axis: int | None = None
    ragged_rows: int | None = None  # their boundaries are int64
    window: Window | None = None  # only this part of the results' first axis; not for ragged rows
    assembled: bool = False  # a column may be generated, or lie in several extents

    @cached_property
    def count(self) -> int:
        return prod(self.shape)

    @cached_property
    def row_length(self) -> int:
        """For ragged rows, the most that it could be."""
        return self.count if self.axis is None else self.shape[self.axis]

    @cached_property
    def rows(self) -> int:
        if self.ragged_rows is not None:
            return self.ragged_rows
        return 1 if self.axis is None else prod(self.shape[: self.axis] + self.shape[self.axis + 1 :])

    @cached_property
    def kept(self) -> int:
        """How many items of each row the results have."""
        return self.row_length

    @cached_property
    def full_shape(self) -> tuple[int, ...]:
        """Of the results, before the window."""
        if self.axis is None:
            return (self.kept,)
        return (*self.shape[: self.axis], self.kept, *self.shape[self.axis + 1 :])

    @cached_property
    def full_count(self) -> int:
        return prod(self.full_shape)

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        return (self.window.length, *self.full_shape[1:]) if self.window else self.full_shape

    @cached_property
    def result_count(self) -> int:
        return prod(self.result_shape)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the input's rows do not lie one after the other."""
        return self.fortran or self.result_is_transposed

    @cached_property
    def result_is_transposed(self) -> bool:
        return self.axis is not None and prod(self.shape[self.axis + 1 :]) > 1

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The type of each result column."""
        return ()

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        boundaries = () if self.ragged_rows is None else (Slot(INDEX, self.ragged_rows + 1),)
        return (*(Slot(dtype, self.count) for dtype in self.columns), *boundaries)

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(Slot(dtype, self.result_count) for dtype in self.results)

    @cached_property
    def is_empty(self) -> bool:
        return not self.full_count  # a scan overflows even outside its window

    @property
    def stable(self) -> Self:
        return self

    def fitted(self, reads: tuple[Slot, ...]) -> Self:
        """For slots that have turned out shorter. Such a task has no axis, window or limit."""
        shape = self.shape if reads[0].length == self.count else (reads[0].length,)
        return replace(self, shape=shape, ragged_rows=None if self.ragged_rows is None else reads[-1].length - 1)

    def scaled(self, by: int, over: int) -> Self:
        """A flat task on a larger or a smaller table."""
        rows = self.ragged_rows and ceil_div(self.ragged_rows * by, over)
        return replace(self, shape=(ceil_div(self.count * by, over),), ragged_rows=rows, window=None)

    @cached_property
    def boundary_bytes(self) -> int:
        return 0 if self.ragged_rows is None else 8 * (self.ragged_rows + 1)

    @cached_property
    def column_sizes(self) -> list[int]:
        return [self.count * width(dtype) for dtype in self.columns]

    @cached_property
    def result_sizes(self) -> list[int]:
        return [self.result_count * width(dtype) for dtype in self.results]

    @cached_property
    def input_bytes(self) -> int:
        return sum(self.column_sizes) + self.boundary_bytes

    @cached_property
    def output_bytes(self) -> int:
        return sum(self.result_sizes)

    def index_of(self, position: int) -> int:
        """From a position counted row by row to the flat index in C order."""
        if self.axis is None:
            return position
        inner = prod(self.shape[self.axis + 1 :])
        row, along = divmod(position, self.row_length)
        return (row // inner * self.row_length + along) * inner + row % inner


class Copy(BaseTask, frozen=True, kw_only=True):
    """Moves a slot between the arena and the card. The worker adds these to a program by itself."""

    slot: Slot
