"""JSON arrays: a list, nested lists of equal length, or lists of unequal length."""

import json
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from gpu.memory.units import MIB
from service.core.errors import Problem
from service.formats.json.array_values import to_column
from service.formats.json.rules import repeated_name, too_deep
from service.formats.schema import MAX_RANK, ArrayOptions, Ragged, Schema, boundaries

MAX_BYTES = 256 * MIB

# Upper bounds on the Python objects behind each of these characters.
_COSTS = {b",": 96, b'"': 160, b"[": 128, b"{": 320, b":": 192}


def check_size(format: str | None, size: int) -> None:
    if format == "json" and size > MAX_BYTES:
        raise Problem("too_large", f"JSON is limited to {MAX_BYTES:,} bytes. Send JSON Lines, .npy or raw bytes.")


class JsonArrayReader:
    @staticmethod
    def working_bytes(body: memoryview) -> int:
        total = 8 * MIB
        for start in range(0, len(body), MIB):
            chunk = bytes(body[start : start + MIB])
            total += sum(cost * chunk.count(mark) for mark, cost in _COSTS.items())
        # One wide character, even an escaped one, makes Python use four bytes for all its neighbours.
        return total + 12 * len(body)

    def __init__(self, body: memoryview, options: ArrayOptions) -> None:
        document = _parse(bytes(body))
        if not isinstance(document, list):
            raise Problem("unsupported_type", "The JSON is a single value. Send a list, or an object of lists.")
        shape, items, self._lengths = _flatten(document)
        self._typed = to_column("values", items, options.dtype, options.folding)
        ragged = Ragged(len(self._lengths)) if self._lengths else None
        self.schema = Schema("array", shape, (self._typed.column,), ragged=ragged)

    def fill(self, arena: memoryview, base: int) -> None:
        if ragged := self.schema.ragged:
            boundaries(arena, self.schema.boundaries_at(base), ragged)[:] = np.cumsum([0, *self._lengths])
        typed, [offsets] = self._typed, self.schema.column_offsets(base)
        arena[offsets.values : offsets.nulls] = typed.values.view(np.uint8).data
        if typed.nulls is not None:
            arena[offsets.nulls : offsets.nulls + typed.nulls.size] = typed.nulls.view(np.uint8).data
        arena[offsets.words : offsets.words + len(typed.words)] = typed.words


def _parse(text: bytes) -> Any:
    # msgspec is far quicker, but lets a name repeat. What it refuses, such as NaN or UTF-16, Python reads or explains.
    if b'"' not in text:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text)
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise too_deep("a flatter list") from None
    except ValueError as error:
        raise Problem("malformed_input", f"The body is not valid JSON: {error}. Correct it there.") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise repeated_name(name)
        found[name] = value
    return found


def _flatten(items: list[Any]) -> tuple[tuple[int, ...], list[Any], list[int]]:
    """The shape, the items, and the rows' lengths if those differ."""
    shape = [len(items)]
    while items and all(type(item) is list for item in items):
        if len(shape) == MAX_RANK:
            raise too_deep("a flatter list")
        lengths = list(map(len, items))
        items = list(chain.from_iterable(items))
        if min(lengths) < max(lengths):
            if len(shape) > 1:
                raise Problem("unsupported_type", "Only a list of rows may be ragged, and this is nested deeper.")
            return (len(items),), items, lengths
        shape.append(lengths[0])
    return tuple(shape), items, []
