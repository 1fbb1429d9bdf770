"""What a body or an answer holds, and how that is packed in the arena."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpu.bfloat16 import BFLOAT16
from gpu.tasks import MASK, width
from gpu.window import Window
from service.core.errors import Problem, quote

MAX_RANK = 64  # NumPy's
MAX_COLUMNS = 4096
FOLDED_BITS = (32, 64)

Folding = Literal["lower", "natural"]

_ROWS_AT_ONCE = 1 << 14
_NUMBER = r"bool|u?int(8|16|32|64)|float(16|32|64)|[<|=]?(b1|\?|[iu][1248]|f[248])"
_TIME = r"(datetime64|timedelta64|[<=]?[mM]8)\[\d{0,6}(Y|M|W|D|h|m|s|ms|us|ns|ps|fs|as)\]"
_TYPES = (
    "bool, int8 to int64, uint8 to uint64, float16 to float64, bfloat16, "
    "or datetime64 or timedelta64 with a unit, as in [s]"
)


class Vocabulary(Struct, frozen=True):
    """The distinct texts of a column, as lines of JSON. The column holds their ranks.

    If the texts are folded, its items are 64 bits wide, and `FOLDED_BITS` hold the ranks of the folded texts.
    """

    count: int
    size: int
    total: int  # bytes of JSON if every item is written out


class Column(Struct, frozen=True):
    name: str
    dtype: str
    nullable: bool = False
    words: Vocabulary | None = None


class ArrayOptions(Struct, frozen=True):
    """What a request says about how to read an encoded array."""

    dtype: str | None = None
    offsets: str | None = None
    folding: Folding | None = None


class Ragged(Struct, frozen=True):
    """Rows of different lengths. Their boundaries are held as int64."""

    rows: int
    name: str = "offsets"  # what a .npz calls the boundaries, and their type there
    dtype: str = "<i8"
    limit: int | None = None  # an answer shows only this many items of each row
    window: Window | None = None  # and only these rows

    @property
    def shown(self) -> Window:
        return self.window or Window(0, self.rows)


class Records(Struct, frozen=True):
    """A table that lies row by row, as in a structured .npy file."""

    description: str  # NumPy's, as a Python literal
    size: int
    offsets: tuple[int, ...]  # of each column in a record


class ColumnOffsets(NamedTuple):
    """Where the parts of a column start in the arena."""

    values: int
    nulls: int
    words: int


class Schema(Struct, frozen=True, dict=True, cache_hash=True):
    """Packed as each column's values followed by its null mask, then any row boundaries, then all the words."""

    form: Literal["array", "table", "pairs"]
    shape: tuple[int, ...]
    columns: tuple[Column, ...]
    fortran: bool = False
    ragged: Ragged | None = None
    records: Records | None = None  # then the columns are not packed one by one

    @cached_property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The columns as a task sees them, with null masks as columns of their own."""
        if self.records:
            return (f"|V{self.records.size}",)
        return tuple(dtype for c in self.columns for dtype in (c.dtype, MASK)[: 1 + c.nullable])

    @cached_property
    def item_bytes(self) -> int:
        return sum(map(width, self.dtypes))

    @property
    def boundary_bytes(self) -> int:
        return 8 * (self.ragged.rows + 1) if self.ragged else 0

    def boundaries_at(self, base: int) -> int:
        return base + self.count * self.item_bytes

    @cached_property
    def size(self) -> int:
        return self.count * self.item_bytes + self.boundary_bytes + sum(c.words.size for c in self.columns if c.words)

    def column_offsets(self, base: int) -> list[ColumnOffsets]:
        found, words = [], self.boundaries_at(base) + self.boundary_bytes
        for column in self.columns:
            nulls = base + self.count * width(column.dtype)
            found.append(ColumnOffsets(base, nulls, words))
            base = nulls + self.count * column.nullable
            words += column.words.size if column.words else 0
        return found


def is_transposed(shape: tuple[int, ...], fortran: bool) -> bool:
    return fortran and sum(length > 1 for length in shape) > 1


def array_schema(dtype: str, shape: tuple[int, ...], fortran: bool = False) -> Schema:
    return Schema("array", shape, (Column("values", dtype),), is_transposed(shape, fortran))


@lru_cache(maxsize=256)
def parse_dtype(name: str) -> str:
    if name == "bfloat16":
        return BFLOAT16
    if not re.fullmatch(f"{_NUMBER}|{_TIME}", name, re.ASCII) or re.search(r"\[0", name):
        raise Problem("unsupported_type", f"The type {quote(name)} is not supported. Use {_TYPES}.")
    return np.dtype(name).str


@lru_cache(maxsize=256)
def type_name(dtype: str) -> str:
    return "bfloat16" if dtype == BFLOAT16 else np.dtype(dtype).name


def check_dtype(dtype: np.dtype[Any]) -> str:
    """For a type that a file declares."""
    if dtype.hasobject:
        raise Problem("unsupported_type", "The array holds pickled objects, which are never loaded. Save numbers.")
    parse_dtype(dtype.name if dtype.names is None else str(dtype))
    return dtype.str


def check_column_count(count: int) -> None:
    if not 0 < count <= MAX_COLUMNS:
        raise Problem("unsupported_type", f"A table needs from 1 to {MAX_COLUMNS} columns.")


def is_valid_shape(shape: tuple[int, ...]) -> bool:
    """NumPy must be able to make the array even if it is empty."""
    return len(shape) <= MAX_RANK and min(shape, default=0) >= 0 and prod(filter(None, shape)) < 2**59


def check_length(schema: Schema, size: int) -> None:
    if size != schema.size:
        raise Problem(
            "malformed_input",
            f"The data has {size:,} bytes of items, but {schema.count:,} items of {schema.item_bytes} bytes "
            f"take {schema.size:,}. Check its type and shape, and that it is whole.",
        )


def boundaries(arena: memoryview, offset: int, ragged: Ragged) -> NDArray[np.int64]:
    return np.frombuffer(arena, np.int64, ragged.rows + 1, offset)


def shown_rows(edges: NDArray[np.int64], ragged: Ragged) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Where the part of each row that the answer shows starts and stops, some rows at a time."""
    window = ragged.shown.as_slice
    all_starts, all_stops = edges[:-1][window], edges[1:][window]
    for first in range(0, all_starts.size, _ROWS_AT_ONCE):
        starts, stops = all_starts[first : first + _ROWS_AT_ONCE], all_stops[first : first + _ROWS_AT_ONCE]
        yield starts, stops if ragged.limit is None else np.minimum(stops, starts + ragged.limit)


def shown_spans(edges: NDArray[np.int64], ragged: Ragged) -> Iterator[tuple[int, int]]:
    """As `shown_rows`, one row at a time."""
    for starts, stops in shown_rows(edges, ragged):
        yield from zip(starts.tolist(), stops.tolist(), strict=True)
