"""Thrift's compact protocol, in which Parquet's footer is written. Fields that nobody looks at survive unchanged."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STOP, _TRUE, _FALSE, _BYTE, _I16, I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, STRUCT = range(13)
_DEEPEST = 32

# The fields to decode, each with those wanted of its own structs, or None for all. Integers are always decoded.
# A function reads each of the field's structs instead: it is told where one starts, and says where it ends.
Wanted = Mapping[int, "Wanted | Callable[[int], int] | None"]


class Struct(dict[int, Any]):
    """Values by field id. `kinds` has the wire type of each."""

    __slots__ = ("kinds",)
    kinds: dict[int, int]


class Skipped(bytes):
    """A field that was not wanted, as it was encoded."""


class List(list[Any]):
    """Its structs may be given as bytes that are already encoded."""

    __slots__ = ("kind",)
    kind: int


def decode(data: bytes, wanted: Wanted | None = None) -> Struct:
    """Raises ValueError or IndexError unless `data` starts with a struct."""
    return read_struct(data, 0, wanted)[0]


def encode(struct: Struct) -> bytes:
    out = bytearray()
    _write(out, STRUCT, struct)
    return bytes(out)


def integers(data: bytes) -> NDArray[np.int64]:
    """Those of up to 9 bytes each that follow one another."""
    encoded = np.frombuffer(data, np.uint8)
    at = np.flatnonzero(encoded < 128)
    lengths, zigzag = np.diff(at, prepend=-1), encoded[at].astype(np.int64)
    for back in range(1, lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > back)
        zigzag[longer] = zigzag[longer] << 7 | encoded[at[longer] - back] & 127
    return (zigzag >> 1) ^ -(zigzag & 1)


def encoded_integer(value: int) -> bytes:
    _write_varint(out := bytearray(), (value << 1) ^ (value >> 63))
    return bytes(out)


def decoded_integer(data: bytes) -> int:
    zigzag = _read_varint(data, 0)[0]
    return (zigzag >> 1) ^ -(zigzag & 1)


def changed(struct: Struct, fields: dict[int, Any]) -> Struct:
    """A copy, with new values for some of its fields."""
    copy = Struct(struct | fields)
    copy.kinds = struct.kinds
    return copy


def structs(items: Iterable[Struct | bytes]) -> List:
    found = List(items)
    found.kind = STRUCT
    return found


def _read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
        if shift > 63:
            raise ValueError("a number is too long")
    return value | byte << shift, at + 1


def read_struct(data: bytes | memoryview, at: int, wanted: Wanted | None, depth: int = 0) -> tuple[Struct, int]:
    """And where it ends. A footer has thousands of these, so the commonest fields are read without a call."""
    struct = Struct()
    kinds = struct.kinds = {}
    field = 0
    while head := data[at]:
        at += 1
        if head > 15:
            field += head >> 4
        else:
            field, at = _read(data, at, _I16, None, depth)
        kinds[field] = kind = head & 15
        if _I16 <= kind <= _I64:
            if (zigzag := data[at]) < 128:
                at += 1
            else:
                zigzag, at = _read_varint(data, at)
            struct[field] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind in (_TRUE, _FALSE):
            struct[field] = kind == _TRUE
        elif wanted is None or field in wanted:
            struct[field], at = _read(data, at, kind, wanted and wanted[field], depth + 1)
        else:
            start, at = at, _skip(data, at, kind, depth + 1)
            struct[field] = Skipped(data[start:at])
    return struct, at + 1


def _read(
    data: bytes | memoryview, at: int, kind: int, wanted: Wanted | Callable[[int], int] | None, depth: int
) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        zigzag, at = _read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if depth > _DEEPEST:
        raise ValueError("the footer is nested too deeply")
    if kind == STRUCT:
        return (None, wanted(at)) if callable(wanted) else read_struct(data, at, wanted, depth)
    if kind in (_BINARY, _DOUBLE):
        size, at = _read_varint(data, at) if kind == _BINARY else (8, at)
        if at + size > len(data):
            raise ValueError("the footer is cut short")
        return data[at : at + size], at + size
    if kind in (_LIST, _SET):
        items = List()
        items.kind = data[at] & 15
        count, at = _read_varint(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
        for _ in range(count):
            item, at = _read(data, at, items.kind, wanted, depth + 1)
            items.append(item)
        return items, at
    if _TRUE <= kind <= _BYTE:
        return data[at], at + 1
    raise ValueError(f"the footer has a field of unknown type {kind}")  # Parquet has no maps


def _skip(data: bytes | memoryview, at: int, kind: int, depth: int) -> int:
    """Where a value ends."""
    if depth > _DEEPEST:
        raise ValueError("the footer is nested too deeply")
    if kind == STRUCT:
        while head := data[at]:
            at = at + 1 if head > 15 else _read_varint(data, at + 1)[1]
            if _I16 <= (kind := head & 15) <= _I64:
                while data[at] > 127:
                    at += 1
                at += 1
            elif kind == _BINARY and data[at] < 128:
                at += 1 + data[at]
            elif kind not in (_TRUE, _FALSE):
                at = _skip(data, at, kind, depth + 1)
        return at + 1
    if kind == _BINARY and data[at] < 128:
        return at + 1 + data[at]
    if kind == _LIST and (head := data[at]) < 0xF0:
        at += 1
        for _ in range(head >> 4):
            at = _skip(data, at, head & 15, depth + 1)
        return at
    return _read(data, at, kind, None, depth)[1]


def _write_varint(out: bytearray, value: int) -> None:
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)


def _write(out: bytearray, kind: int, value: Any) -> None:
    if _I16 <= kind <= _I64:
        _write_varint(out, (value << 1) ^ (value >> 63))
    elif isinstance(value, Skipped):
        out += value
    elif kind == STRUCT and isinstance(value, Struct):
        last = 0
        for field in sorted(value):
            field_kind = value.kinds[field]
            if 0 < field - last < 16:
                out.append((field - last) << 4 | field_kind)
            else:
                out.append(field_kind)
                _write(out, _I16, field)
            if field_kind not in (_TRUE, _FALSE):
                _write(out, field_kind, value[field])
            last = field
        out.append(_STOP)
    elif kind in (_LIST, _SET):
        out.append(min(len(value), 15) << 4 | value.kind)
        if len(value) >= 15:
            _write_varint(out, len(value))
        for item in value:
            _write(out, value.kind, item)
    elif kind <= _BYTE:
        out.append(value)
    else:
        if kind == _BINARY:
            _write_varint(out, len(value))
        out += value
