"""Views of a task's columns in the arena, read a chunk at a time."""

from collections.abc import Iterator
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.backend import Run
from gpu.cpu.footprint import CHUNK
from gpu.tasks import Task

Array = NDArray[Any]


def inputs(task: Task, run: Run, arena: mmap) -> list[Array]:
    shape = task.shape if task.fortran else (task.count,)
    places = zip(task.columns, task.input_offsets(run.source), strict=True)
    return [np.ndarray(shape, dtype, arena, offset, order="F") for dtype, offset in places]


def outputs(task: Task, run: Run, arena: mmap) -> list[Array]:
    places = zip(task.results, task.output_offsets(run.target), strict=True)
    return [np.ndarray(task.count, dtype, arena, offset) for dtype, offset in places]


def pick(column: Array, where: slice | Array) -> Array:
    """Items by their flat position in C order, without copying the whole column."""
    return column[where] if column.ndim == 1 else column.flat[where]


def chunks(count: int, run: Run, reverse: bool = False) -> Iterator[slice]:
    starts = range(0, count, CHUNK)
    for start in reversed(starts) if reverse else starts:
        run.step("compute")
        yield slice(start, min(start + CHUNK, count))
