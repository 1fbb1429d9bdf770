"""What a job computes, apart from where its data lies.

A task reads columns of one length, packed one after the other, and writes its results likewise.
Types are NumPy's `dtype.str`. Tasks are hashable, so what is derived from them can be cached.
"""

from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod
from typing import Any, Literal

import numpy as np
from msgspec import Struct

Operation = Literal["sum", "prod", "min", "max"]

INDEX = "<i8"
MASK = "|b1"

_SHORTEST_SELECTED_ROW = 1 << 15


@lru_cache(maxsize=1024)
def width(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def little_endian(dtype: str) -> str:
    return dtype.replace(">", "<")


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned type with the same size and byte order."""
    return np.dtype(f"{dtype.str[0]}u{dtype.itemsize}")


class _Task(Struct, frozen=True, kw_only=True, dict=True, cache_hash=True):
    """Works along `axis`; or, with none, on the items in C order, as one row or as ragged ones."""

    columns: tuple[str, ...]
    shape: tuple[int, ...]
    fortran: bool = False  # of the input; results are in C order
    axis: int | None = None
    ragged_rows: int | None = None  # their boundaries follow the columns, as int64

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
    def result_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return (self.kept,)
        return (*self.shape[: self.axis], self.kept, *self.shape[self.axis + 1 :])

    @cached_property
    def result_count(self) -> int:
        return prod(self.result_shape)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the input's rows do not lie one after the other."""
        return self.fortran or (self.axis is not None and prod(self.shape[self.axis + 1 :]) > 1)

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The type of each result column."""
        return ()

    @cached_property
    def boundary_bytes(self) -> int:
        return 0 if self.ragged_rows is None else 8 * (self.ragged_rows + 1)

    @cached_property
    def input_bytes(self) -> int:
        return self.count * sum(map(width, self.columns)) + self.boundary_bytes

    @cached_property
    def output_bytes(self) -> int:
        return self.result_count * sum(map(width, self.results))

    def input_offsets(self, base: int) -> list[int]:
        return _pack(self.columns, self.count, base)

    def boundaries_offset(self, base: int) -> int:
        return base + self.input_bytes - self.boundary_bytes

    def output_offsets(self, base: int) -> list[int]:
        return _pack(self.results, self.result_count, base)

    def index_of(self, position: int) -> int:
        """From a position counted row by row to the flat index in C order."""
        if self.axis is None:
            return position
        inner = prod(self.shape[self.axis + 1 :])
        row, along = divmod(position, self.row_length)
        return (row // inner * self.row_length + along) * inner + row % inner


def _pack(dtypes: tuple[str, ...], count: int, base: int) -> list[int]:
    return list(accumulate([count * width(dtype) for dtype in dtypes[:-1]], initial=base))


class SortKey(Struct, frozen=True):
    """A column with nulls sorts as two keys: its null mask, then its values."""

    column: int
    descending: bool = False
    nulls_first: bool = False  # places NaT
    by_magnitude: bool = False
    bits: tuple[int, int] | None = None  # compare only these, from the first up to the second


class Sort(_Task, frozen=True, kw_only=True, tag=True):
    """The results are the `returned` columns, then the positions within rows if `indices`."""

    keys: tuple[SortKey, ...]
    returned: tuple[int, ...]
    indices: bool = False
    little_endian: bool = False  # else each column keeps its byte order
    limit: int | None = None  # not for ragged rows

    @cached_property
    def kept(self) -> int:
        return self.row_length if self.limit is None else min(self.limit, self.row_length)

    @cached_property
    def selects(self) -> bool:
        """Whether picking out the kept items first beats sorting whole rows."""
        one_key = len(self.keys) == 1 and (self.rows == 1 or len(self.columns) == 1)
        return one_key and self.row_length >= max(_SHORTEST_SELECTED_ROW, 4 * self.kept)

    @cached_property
    def results(self) -> tuple[str, ...]:
        kept = tuple(self.columns[column] for column in self.returned)
        if self.little_endian:
            kept = tuple(map(little_endian, kept))
        return (*kept, INDEX) if self.indices else kept


class Scan(_Task, frozen=True, kw_only=True, tag=True):
    """Scans the first column. A second one is its null mask, which is returned as it came."""

    op: Operation
    out_dtype: str
    exclusive: bool = False
    reverse: bool = False
    wrap: bool = False
    initial: int | None = None  # a 64-bit word's bits: as numbers, 0.0 and -0.0 would be one task

    @cached_property
    def nullable(self) -> bool:
        return len(self.columns) > 1

    @cached_property
    def results(self) -> tuple[str, ...]:
        return (self.out_dtype, *self.columns[1:])


Task = Sort | Scan


@lru_cache(maxsize=256)
def interned(task: Task) -> Task:
    """The first task equal to this one, which has worked out its properties already."""
    return task
