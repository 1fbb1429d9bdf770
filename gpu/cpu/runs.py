"""Finds the runs of equal rows, and from them distinct items and ranks."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from gpu.cpu.columns import Array, chunks, read, write
from gpu.ordering import key_order
from gpu.run import Lengths, Run
from gpu.storage import Storage
from gpu.tasks import INDEX, BaseRowTask, Distinct, FindRuns, Rank, SortKey, bits_of


def find_runs(task: FindRuns, run: Run, storage: Storage) -> Lengths:
    found, keys = 1, list(map(SortKey, range(len(task.columns))))
    write(storage, run.targets[0], 0, np.zeros(1, INDEX))
    for edges in _runs(task, keys, run, storage):
        write(storage, run.targets[0], found, edges[1:])
        found += edges.size - 1
    return [found]


def distinct(task: Distinct, run: Run, storage: Storage) -> Lengths:
    found = 0
    for edges in _runs(task, task.keys, run, storage):
        picks = edges[1:] - 1 if task.last else edges[:-1]
        # Only the first run may have begun long before, so it is read apart.
        for at, some in ((0, picks[:1]), (1, picks[1:]))[: picks.size]:
            span = slice(int(some[0]), int(some[-1]) + 1)
            for target, column in zip(run.targets, task.returned, strict=False):
                items = read(storage, run.sources[column], task.columns[column], span)
                write(storage, target, found + at, items[some - span.start])
        if task.counts:
            write(storage, run.targets[-1], found, np.diff(edges))
        found += picks.size
    return [found] * len(task.writes)


def rank(task: Rank, run: Run, storage: Storage) -> None:
    out, positions = storage.writable(run.targets[0], *task.writes[0]), run.sources[len(task.columns) - 1]
    dense_before = 0
    for edges in _runs(task, task.keys, run, storage):
        rows = row_starts(task, run, storage, edges[:-1])
        lowest, highest = edges[:-1] + 1 - rows, edges[1:] - rows
        ranks = (lowest + highest) / 2 if task.method == "average" else highest if task.method == "max" else lowest
        if task.method == "dense":
            numbers = np.arange(rows.size)
            ranks = numbers + 1 - np.maximum.accumulate(np.where(lowest == 1, numbers, -dense_before))
            dense_before = int(ranks[-1])
        for part in chunks(int(edges[0]), int(edges[-1]), run):
            lengths = np.diff(edges.clip(part.start, part.stop))
            own_rows = rows.repeat(lengths)
            own = np.arange(part.start, part.stop) + 1 - own_rows if task.method == "ordinal" else ranks.repeat(lengths)
            out[read(storage, positions, INDEX, part) + own_rows * task.positions_in_rows] = own


def row_starts(task: BaseRowTask, run: Run, storage: Storage, items: Array) -> Array:
    """Of the row that holds each of these items."""
    if task.ragged_rows is None:
        return np.asarray(items - items % task.row_length)
    edges = storage.view(run.sources[-1], INDEX, task.ragged_rows + 1)
    starts: Array = edges[edges.searchsorted(items, "right") - 1]
    return starts


def _runs(task: FindRuns | Distinct | Rank, keys: Sequence[SortKey], run: Run, storage: Storage) -> Iterator[Array]:
    """The edges of the runs that end in each chunk, beginning with the last edge of those before."""
    last = 0
    for part in chunks(0, task.count, run):
        beyond = min(part.stop + 1, task.count)
        ends = np.zeros(part.stop - part.start, bool)
        ends[-1] = part.stop == task.count
        for key in keys:
            items = read(storage, run.sources[key.column], task.columns[key.column], slice(part.start, beyond))
            ends[: items.size - 1] |= _differ(items, task.columns[key.column], key)
        if isinstance(task, Rank) and task.rows > 1:
            nexts = np.arange(part.start + 1, beyond)
            ends[: nexts.size] |= row_starts(task, run, storage, nexts) == nexts
        if ends.any():
            edges = np.r_[last, part.start + 1 + np.flatnonzero(ends)]
            last = int(edges[-1])
            yield edges


def _differ(items: Array, dtype: str, key: SortKey) -> Array:
    """Whether each item but the first differs from the one before it."""
    if items.dtype.kind in "bf" or key.by_magnitude or key.bits:
        items = key_order(dtype, key).encode(items.view(bits_of(items.dtype)))
    words = items.view(f"u{np.gcd(items.itemsize, 8)}").reshape(items.size, -1)
    differs: Array = reduce(np.logical_or, (column[1:] != column[:-1] for column in words.T))
    return differs
