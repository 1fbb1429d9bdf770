"""Text rewritten so that its bytes have the order of `key=lower` or `key=natural`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from service.core.errors import Problem, quote
from service.formats.arrow import layouts
from service.formats.helper_budget import HelperBudget
from service.formats.spelling import characters, offsets_of
from service.tables.store import joining_bytes
from service.tables.table import Table

_WORKING_GROWTH = 64  # for each byte of a piece
_LONG_RUN = 255  # a count of digits from here on takes four more bytes


def is_text(type: pa.DataType) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    return layouts.is_bytes(type) or layouts.is_view(type)


def working_bytes(memory: HelperBudget, size: int) -> int:
    """For folding so much text."""
    folding = memory.in_flight(_WORKING_GROWTH * min(size, _piece_bytes(memory)), _WORKING_GROWTH * size)
    return folding + joining_bytes(memory, size)


def _piece_bytes(memory: HelperBudget) -> int:
    return min(1 << 20, memory.budget >> 12)


def folded(table: Table, name: str, column: pa.ChunkedArray, is_natural: bool) -> pa.ChunkedArray:
    context = table.context
    if pa.types.is_dictionary(column.type):
        if not column.num_chunks:
            return pa.chunked_array([], pa.large_binary())
        values = folded(table, name, pa.chunked_array([column.chunk(0).dictionary]), is_natural)
        context.memory.keep(values.nbytes)
        whole = values.combine_chunks()
        return pa.chunked_array([pa.DictionaryArray.from_arrays(c.indices, whole, safe=False) for c in column.chunks])

    def fold(piece: pa.Array) -> pa.Array:
        try:
            lower = pc.utf8_lower(piece.cast(pa.large_string())).view(pa.large_binary())
        except pa.ArrowInvalid:
            detail = f"{quote(name)} holds bytes that are not UTF-8, and so has no lower case. Leave out key."
            raise Problem("unsupported_type", detail) from None
        return _with_counted_digits(lower) if is_natural else lower

    pieces, sizes, most = list[pa.Array](), [0], _piece_bytes(context.memory)
    for chunk in column.chunks:
        for first in range(0, len(chunk), context.part_rows):
            with context.memory.using(32 * context.part_rows):
                ends = np.cumsum(layouts.row_bytes(part := chunk.slice(first, context.part_rows), True))
                cuts = [0, *(1 + np.flatnonzero(np.diff(ends // most))).tolist(), len(part)]
            pieces += map(part.slice, cuts, np.diff(cuts).tolist())
            sizes += np.diff(np.append(0, ends)[cuts]).tolist()
    made = context.memory.map(fold, pieces, _WORKING_GROWTH * max(sizes))
    return table.store.joined(made, pa.large_binary(), sum(sizes))


def _with_counted_digits(text: pa.Array) -> pa.Array:
    """Each run of digits becomes "0", its count and itself, without leading zeros. The shorter number is then less."""
    codes, offsets = np.frombuffer(characters(text), np.uint8), offsets_of(text) - offsets_of(text)[0]
    is_digit = np.append(codes - ord("0") < 10, False)
    follows_digit = np.append(False, is_digit[:-1])
    is_edge = is_digit != follows_digit
    is_edge[offsets] = True
    starts, stops = np.flatnonzero(is_edge & is_digit), np.flatnonzero(is_edge & follows_digit)
    solid = np.append(np.flatnonzero(codes != ord("0")), codes.size)
    firsts = np.minimum(solid[solid.searchsorted(starts)], stops)
    counts = stops - firsts

    heads = np.empty((starts.size, 6), np.uint8)
    heads[:, 0], heads[:, 1] = ord("0"), np.minimum(counts, _LONG_RUN)
    heads[:, 2:] = counts.astype(">u4").view(np.uint8).reshape(-1, 4)
    head_sizes = np.where(counts < _LONG_RUN, 2, 6)
    depth = np.zeros(codes.size + 1, np.int8)  # 1 within leading zeros
    depth[starts[starts < firsts]] += 1
    depth[firsts[starts < firsts]] -= 1
    zeros_before = np.append(0, np.cumsum(firsts - starts))
    kept = codes[depth.cumsum(dtype=np.int8)[:-1] == 0]
    places = np.repeat(starts - zeros_before[:-1], head_sizes)
    made = np.insert(kept, places, heads[np.arange(6) < head_sizes[:, None]])
    offsets += (np.append(0, np.cumsum(head_sizes)) - zeros_before)[starts.searchsorted(offsets)]
    validity = text.is_valid().buffers()[1] if text.null_count else None
    return pa.Array.from_buffers(pa.large_binary(), len(text), [validity, pa.py_buffer(offsets), pa.py_buffer(made)])
