"""JSON answers, written a chunk at a time so that memory does not grow with the data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from gpu.memory.units import MIB
from service.formats.buffer_file import BufferFile
from service.formats.schema import Column, Place, Schema

_CHUNK = 1 << 14


def size_bound(schema: Schema) -> int:
    total = 2
    for column in schema.columns:
        total += len(to_json(column.name)) + 4 + schema.count * _longest_item(column)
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


def write(schema: Schema, arena: memoryview, places: list[Place], out: BufferFile) -> None:
    if schema.form == "array":
        _write_column(schema, schema.columns[0], arena, places[0], out)
        return
    for position, (column, place) in enumerate(zip(schema.columns, places, strict=True)):
        out.write((b"," if position else b"{") + to_json(column.name) + b":")
        _write_column(schema, column, arena, place, out)
    out.write(b"}")


def _write_column(schema: Schema, column: Column, arena: memoryview, place: Place, out: BufferFile) -> None:
    values = np.frombuffer(arena, column.dtype, schema.count, place.values)
    nulls = np.frombuffer(arena, bool, schema.count, place.nulls) if column.nullable else None
    words = bytes(arena[place.words : place.words + column.words.size]).split(b"\n") if column.words else None
    out.write(b"[")
    for start in range(0, schema.count, _CHUNK):
        part = slice(start, start + _CHUNK)
        items = _items(values[part], None if nulls is None else nulls[part])
        if start:
            out.write(b",")
        if words is None:
            out.write(to_json(items, inf_nan_mode="strings")[1:-1])
        else:
            out.write(b",".join([b"null" if rank is None else words[rank] for rank in items]))
    out.write(b"]")


def _items(values: NDArray[Any], nulls: NDArray[np.bool_] | None) -> list[Any]:
    if values.dtype.kind in "mM":
        values = values.astype(values.dtype.newbyteorder("="))
        nulls = np.isnat(values)
        values = np.datetime_as_string(values) if values.dtype.kind == "M" else values.view(np.int64)
    items: list[Any] = values.tolist()
    if nulls is not None:
        for index in np.flatnonzero(nulls).tolist():
            items[index] = None
    return items
