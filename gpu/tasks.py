"""What a job computes, apart from where its data lies.

A task reads columns of one length, packed one after the other, and writes its results likewise.
Types are NumPy's `dtype.str`. Tasks are hashable, so what is derived from them can be cached.
"""

from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, Literal

import numpy as np
from msgspec import Struct

Operation = Literal["sum", "prod", "min", "max"]

INDEX = "<i8"
MASK = "|b1"


@lru_cache(maxsize=1024)
def width(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def little_endian(dtype: str) -> str:
    return dtype.replace(">", "<")


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned type with the same size and byte order."""
    return np.dtype(f"{dtype.str[0]}u{dtype.itemsize}")


class _Task(Struct, frozen=True, kw_only=True):
    columns: tuple[str, ...]
    shape: tuple[int, ...]
    fortran: bool = False  # of the input; results are flat, in C order

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def results(self) -> tuple[str, ...]:
        """The type of each result column."""
        return ()

    @property
    def input_bytes(self) -> int:
        return self.count * sum(map(width, self.columns))

    @property
    def output_bytes(self) -> int:
        return self.count * sum(map(width, self.results))

    def input_offsets(self, base: int) -> list[int]:
        return self._pack(self.columns, base)

    def output_offsets(self, base: int) -> list[int]:
        return self._pack(self.results, base)

    def _pack(self, dtypes: tuple[str, ...], base: int) -> list[int]:
        count = self.count
        return list(accumulate((count * width(dtype) for dtype in dtypes[:-1]), initial=base))


class SortKey(Struct, frozen=True):
    """A column with nulls sorts as two keys: its null mask, then its values."""

    column: int
    descending: bool = False
    nulls_first: bool = False  # places NaT


class Sort(_Task, frozen=True, kw_only=True, tag=True):
    """The results are the `returned` columns, then the positions if `indices`."""

    keys: tuple[SortKey, ...]
    returned: tuple[int, ...]
    indices: bool = False
    little_endian: bool = False  # else each column keeps its byte order

    @property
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

    @property
    def nullable(self) -> bool:
        return len(self.columns) > 1

    @property
    def results(self) -> tuple[str, ...]:
        return (self.out_dtype, *self.columns[1:])


Task = Sort | Scan
