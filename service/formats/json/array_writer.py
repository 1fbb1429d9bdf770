"""JSON answers, written a chunk at a time so that memory does not grow with the data."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from gpu.bfloat16 import values_of
from gpu.memory.units import MIB
from service.formats.buffer_file import BufferFile
from service.formats.schema import FOLDED_BITS, Column, ColumnOffsets, Schema, shown_spans

T = TypeVar("T")

_CHUNK = 1 << 14


def size_bound(schema: Schema) -> int:
    total = 2
    inner_lists = schema.ragged.rows if schema.ragged else sum(accumulate(schema.shape[:-1], mul))
    for column in schema.columns:
        total += len(to_json(column.name)) + 4 + len("[],") * inner_lists + schema.count * _longest_item(column)
        total += column.words.total if column.words else 0
    return total


def _longest_item(column: Column) -> int:
    """With its comma."""
    dtype = np.dtype(column.dtype)
    if column.words:
        return len("null,")
    return {"f": 25, "M": 56}.get(dtype.kind) or max(len("false,"), 5 * dtype.itemsize // 2 + 2)


def working_bytes(schema: Schema) -> int:
    words = [column.words for column in schema.columns if column.words]
    return 16 * MIB + sum(2 * text.size + 64 * text.count + 2 * text.total for text in words)


def write(
    schema: Schema, arena: memoryview, layout: list[ColumnOffsets], edges: NDArray[np.int64] | None, out: BufferFile
) -> None:
    for position, (column, offsets) in enumerate(zip(schema.columns, layout, strict=True)):
        if schema.form != "array":
            out.write((b"," if position else b"{") + to_json(column.name) + b":")
        writer = _ColumnWriter(schema, column, arena, offsets, out)
        if schema.ragged and edges is not None:
            writer.write_rows(shown_spans(edges, schema.ragged))
        else:
            writer.write_nested(schema.shape, 0)
    if schema.form != "array":
        out.write(b"}")


class _ColumnWriter:
    """Rows are mostly asked for in order, so one chunk of spelled-out items is kept at a time."""

    def __init__(
        self, schema: Schema, column: Column, arena: memoryview, offsets: ColumnOffsets, out: BufferFile
    ) -> None:
        self._dtype = column.dtype
        self._values = np.frombuffer(arena, column.dtype, schema.count, offsets.values)
        self._nulls = np.frombuffer(arena, bool, schema.count, offsets.nulls) if column.nullable else None
        self._words = (
            bytes(arena[offsets.words : offsets.words + column.words.size]).split(b"\n") if column.words else None
        )
        self._out = out
        self._first = 0
        self._spelled: list[bytes] = []

    def write_nested(self, shape: tuple[int, ...], start: int) -> None:
        if len(shape) == 1:
            self._write_row(start, start + shape[0])
            return
        for position in self._listed(range(shape[0])):
            self.write_nested(shape[1:], start + position * prod(shape[1:]))

    def write_rows(self, rows: Iterable[tuple[int, int]]) -> None:
        for start, stop in self._listed(rows):
            self._write_row(start, stop)

    def _listed(self, members: Iterable[T]) -> Iterator[T]:
        """Writes the brackets and commas around what the caller writes for each."""
        self._out.write(b"[")
        for position, member in enumerate(members):
            self._out.write(b"," * bool(position))
            yield member
        self._out.write(b"]")

    def _write_row(self, start: int, stop: int) -> None:
        separator = b""
        self._out.write(b"[")
        while start < stop:
            text, count = self._some_items(start, stop)
            self._out.write(separator + text)
            start, separator = start + count, b","
        self._out.write(b"]")

    def _some_items(self, start: int, stop: int) -> tuple[bytes, int]:
        """The first of these with commas between them, and how many they are."""
        if self._words is None and stop - start >= _CHUNK:
            return self._numbers(slice(start, start + _CHUNK)), _CHUNK
        if not self._first <= start < self._first + len(self._spelled):
            end = start + _CHUNK if start >= self._first else min(stop, start + _CHUNK)
            self._first, self._spelled = start, self._spell(slice(start, end))
        some = self._spelled[start - self._first : stop - self._first]
        return b",".join(some), len(some)

    def _spell(self, part: slice) -> list[bytes]:
        if self._words is None:
            return self._numbers(part).split(b",")
        return [b"null" if rank is None else self._words[rank % (1 << FOLDED_BITS[0])] for rank in self._items(part)]

    def _numbers(self, part: slice) -> bytes:
        if self._values.dtype.kind == "f":  # msgspec would write NaN and the infinities as null
            return to_json(self._items(part), inf_nan_mode="strings")[1:-1]
        return msgspec.json.encode(self._items(part))[1:-1]

    def _items(self, part: slice) -> list[Any]:
        values = values_of(self._values[part], self._dtype)
        nulls = None if self._nulls is None else self._nulls[part]
        if values.dtype.kind in "mM":
            values = values.astype(values.dtype.newbyteorder("="))
            nulls = np.isnat(values)
            values = np.datetime_as_string(values) if values.dtype.kind == "M" else values.view(np.int64)
        items: list[Any] = values.tolist()
        if nulls is not None:
            for index in np.flatnonzero(nulls).tolist():
                items[index] = None
        return items
