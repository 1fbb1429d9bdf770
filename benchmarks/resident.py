"""Sortyard's worker, in this process, timed without its copies."""

import mmap
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np

from gpu.backend import Stage, open_backend
from gpu.executor import Executor
from gpu.messages import Job
from gpu.tasks import Task


class Worker:
    def __init__(self, arena_bytes: int, cache_dir: Path) -> None:
        self._arena = mmap.mmap(-1, arena_bytes, flags=mmap.MAP_PRIVATE)
        self._arena.madvise(mmap.MADV_HUGEPAGE)
        backend = open_backend("cuda", self._arena, cache_dir, False)
        self.device = backend.device
        self._unpin = backend.unpin
        self._executor = Executor(backend)

    def time(self, task: Task, columns: list[Any], repeats: int) -> tuple[float, list[Any]]:
        """Wall time from the data being on the card to the answer being there, Python included."""
        target = len(self._arena) // 2
        for column, offset in zip(columns, task.input_offsets(0), strict=True):
            column.get(out=np.ndarray(column.shape, column.dtype, self._arena, offset))
        seconds = [self._compute_seconds(Job(0, task, 0, target, self.device.memory_bytes)) for _ in range(repeats + 1)]
        self._unpin(0, len(self._arena))  # CuPy cannot copy across the edge of a pin
        places = zip(task.results, task.output_offsets(target), strict=True)
        results = [cp.asarray(np.ndarray(task.count, dtype, self._arena, offset)) for dtype, offset in places]
        return statistics.median(seconds[1:]), results

    def _compute_seconds(self, job: Job) -> float:
        marks: list[tuple[Stage, float]] = []
        self._executor.execute(job, lambda stage: marks.append((stage, time.perf_counter())))
        return sum(end - start for (stage, start), (_, end) in pairwise(marks) if stage == "compute")
