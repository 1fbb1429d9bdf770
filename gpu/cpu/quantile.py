"""Quantiles of sorted rows, or by selection."""

from functools import partial

import numpy as np

from gpu.cpu.columns import Array, chunks, read, write
from gpu.errors import Refused
from gpu.ordering import KeyOrder
from gpu.quantiles import missing, quantiles, refuses_empty_rows
from gpu.run import Run
from gpu.selection import select_quantiles
from gpu.storage import Storage
from gpu.tasks import INDEX, Quantile, StridedTask

_FILTER_BITS = 16


def quantile(task: Quantile, run: Run, storage: Storage) -> None:
    if task.selects:
        write(storage, run.targets[0], 0, select_quantiles(task, partial(_count_prefixes, task, run, storage)))
        return
    items, *rest = (storage.view(source, *slot) for source, slot in zip(run.sources, task.reads, strict=True))
    edges, all_q = None if task.ragged_rows is None else rest.pop(), np.array(task.q)
    for part in chunks(0, task.writes[0].length, run):
        places = np.arange(part.start, part.stop)
        which, rows = np.divmod(places, all_q.size)[::-1] if task.by_row else np.divmod(places, task.rows)
        firsts, counts = row_extents(task, rows, edges)
        if rest or items.dtype.kind in "mM":
            counts = _count_values(items, rest, firsts, counts, task.stride)
        filled = counts > 0
        if refuses_empty_rows(task) and not filled.all():
            raise Refused("empty row", int(rows[filled.argmin()]))
        results, item_at = np.full(rows.size, missing(task)), partial(_item_at, items, firsts[filled], task.stride)
        results[filled] = quantiles(task, counts[filled], all_q[which[filled]], item_at)
        for target, column in zip(run.targets, (results, ~filled), strict=False):
            write(storage, target, part.start, column)


def row_extents(task: StridedTask, rows: Array, edges: Array | None) -> tuple[Array, Array]:
    """Each row's first item, and its length."""
    if edges is not None:
        return edges[rows], edges[rows + 1] - edges[rows]
    outer, inner = np.divmod(rows, task.stride)
    return outer * task.row_length * task.stride + inner, np.full(rows.size, task.row_length, INDEX)


def _item_at(items: Array, firsts: Array, stride: int, along: Array) -> Array:
    found: Array = items[firsts + along * stride]
    return found


def _count_values(items: Array, masks: list[Array], firsts: Array, lengths: Array, stride: int) -> Array:
    """By a search for each row's first null."""
    low, high = np.zeros_like(lengths), lengths
    while (rows := np.flatnonzero(low < high)).size:
        middle = (low[rows] + high[rows]) // 2
        places = firsts[rows] + middle * stride
        is_null = np.isnat(items[places]) if items.dtype.kind in "mM" else np.zeros(rows.size, bool)
        if masks:
            is_null |= masks[0][places]
        high[rows[is_null]], low[rows[~is_null]] = middle[is_null], middle[~is_null] + 1
    return low


def _count_prefixes(
    task: Quantile, run: Run, storage: Storage, order: KeyOrder, prefixes: Array, shift: int, bits: int
) -> Array:
    counts, known = np.zeros(prefixes.size << bits, np.int64), 8 * order.width - shift - bits
    # Most codes are passed over by one look at a table of their leading bits.
    dropped = 8 * order.width - min(known, _FILTER_BITS)
    may_match = np.zeros(1 << min(known, _FILTER_BITS), bool)
    may_match[prefixes >> dropped] = True
    for part in chunks(0, task.count, run):
        codes = order.encode(read(storage, run.sources[0], prefixes.dtype.str, part))
        if known:
            codes = codes[may_match.take(codes >> dropped)]
            owners = prefixes.searchsorted(codes, "right") - 1
            bins = (codes ^ prefixes[owners]) >> shift
            places = ((owners << bits) + bins.astype(np.int64))[bins >> bits == 0]
        else:
            places = (codes >> shift).astype(np.int64)
        counts += np.bincount(places, minlength=counts.size)
    return counts.reshape(prefixes.size, -1)
