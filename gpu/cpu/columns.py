"""Views of a task's columns in the arena, read row by row and a chunk at a time."""

from collections.abc import Iterator
from itertools import pairwise
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu.backend import Run
from gpu.cpu.footprint import CHUNK
from gpu.tasks import Task

Array = NDArray[Any]


def inputs(task: Task, run: Run, arena: mmap) -> list[Array]:
    places = zip(task.columns, task.input_offsets(run.source), strict=True)
    order: Any = "F" if task.fortran else "C"
    return [_by_rows(np.ndarray(task.shape, dtype, arena, offset, order=order), task) for dtype, offset in places]


def outputs(task: Task, run: Run, arena: mmap) -> list[Array]:
    places = zip(task.results, task.output_offsets(run.target), strict=True)
    return [_by_rows(np.ndarray(task.result_shape, dtype, arena, offset), task) for dtype, offset in places]


def _by_rows(array: Array, task: Task) -> Array:
    if task.axis is not None:
        array = np.moveaxis(array, task.axis, -1)
    # NumPy's flat iterator takes no more than 32 axes.
    return array.reshape(-1) if array.flags.c_contiguous else array.squeeze()


def pick(column: Array, where: slice | Array) -> Array:
    """Items by their position counted row by row, without copying the whole column."""
    return column[where] if column.ndim == 1 else column.flat[where]


def put(column: Array, where: slice, items: Array) -> None:
    (column if column.ndim == 1 else column.flat)[where] = items


def chunks(start: int, stop: int, run: Run, reverse: bool = False) -> Iterator[slice]:
    starts = range(start, stop, CHUNK)
    for first in reversed(starts) if reverse else starts:
        run.step("compute")
        yield slice(first, min(first + CHUNK, stop))


class Batch(NamedTuple):
    """Consecutive rows: as many as fit a chunk, or a single long one."""

    first_row: int
    start: int
    stop: int
    lengths: Array


def batches(task: Task, run: Run, arena: mmap, reverse: bool = False) -> Iterator[Batch]:
    def boundaries(first: int, last: int) -> Array:
        if task.ragged_rows is None:
            return np.arange(first, last + 1) * task.row_length
        return np.ndarray(last + 1 - first, np.int64, arena, task.boundaries_offset(run.source) + 8 * first).copy()

    for rows in chunks(0, task.rows, run, reverse):
        edges, cuts = boundaries(rows.start, rows.stop), [0]
        while cuts[-1] < edges.size - 1:
            cuts.append(max(cuts[-1] + 1, int(edges.searchsorted(edges[cuts[-1]] + CHUNK, "right")) - 1))
        for low, high in list(pairwise(cuts))[:: -1 if reverse else 1]:
            if edges[low] < edges[high]:
                run.step("compute")
                yield Batch(rows.start + low, int(edges[low]), int(edges[high]), np.diff(edges[low : high + 1]))


def equal_rows(lengths: Array) -> Iterator[Array]:
    """For each length in a batch, the positions of those rows' items, one row to a line."""
    starts = np.cumsum(lengths) - lengths
    for length in np.unique(lengths[lengths > 0]):
        yield starts[lengths == length, None] + np.arange(length)
