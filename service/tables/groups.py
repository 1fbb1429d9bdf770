"""Runs of equal keys among sorted rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from service.tables.context import Context


def differs(columns: list[NDArray[Any]]) -> NDArray[np.bool_]:
    """Whether each row differs from the one before, as a sort sees it. The first does."""
    found = np.zeros(columns[0].size, bool)
    found[:1] = True
    for items in columns:
        for words in items.view("<u8").reshape(items.size, -1).T if items.dtype.kind == "V" else [items]:
            unequal = words[1:] != words[:-1]
            found[1:] |= unequal & ~(np.isnan(words[1:]) & np.isnan(words[:-1])) if items.dtype.kind == "f" else unequal
    return found


def group_edges(context: Context, columns: list[NDArray[Any]]) -> NDArray[np.int64]:
    """Where each run starts, and then the number of rows."""
    count = columns[0].size

    def starts(start: int, stop: int) -> NDArray[np.bool_]:
        first = max(0, start - 1)
        return differs([items[first:stop] for items in columns])[start - first :]

    with context.heap.using(count):
        marks = context.in_parts(starts, count, 8)
        context.heap.keep(8 * (1 + sum(map(int, map(np.count_nonzero, marks)))))
        edges = np.empty(1 + sum(map(int, map(np.count_nonzero, marks))), np.int64)
        done = row = 0
        for part in marks:
            found = np.flatnonzero(part)
            edges[done : done + found.size] = row + found
            done, row = done + found.size, row + part.size
    edges[-1] = count
    return edges


def heads(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The positions of the first `lengths` items from each of `starts`."""
    ends = np.cumsum(lengths)
    positions = np.repeat(starts - (ends - lengths), lengths)
    positions += np.arange(positions.size)
    return positions
