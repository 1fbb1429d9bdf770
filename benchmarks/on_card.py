"""Wall time around work on the card, the same for Sortyard and for its peers: Python is included."""

import mmap
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import cupy as cp

from gpu.cuda.startup import open_cuda
from gpu.executor import Executor
from gpu.messages import WorkerJob
from gpu.places import packed
from gpu.program import Program
from gpu.run import Stage
from gpu.tasks import RowTask

Timing = tuple[float, Any]

_REPEATS = 5
_SLOW_SECONDS = 0.2  # such a peer is timed only once more


def on_card(work: Callable[[], Any], prepare: Callable[[], Any] = tuple) -> Timing:
    seconds: list[float] = []
    result = None
    while len(seconds) <= _REPEATS and not (len(seconds) > 1 and seconds[-1] > _SLOW_SECONDS):
        del result
        prepare()
        cp.cuda.runtime.deviceSynchronize()
        started = time.perf_counter()
        result = work()
        cp.cuda.runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]), cp.asarray(result).ravel()


class Worker:
    """The worker's own entry point, in this process. All its time counts but that of the PCIe copies."""

    def __init__(self, arena_bytes: int, cache_dir: Path) -> None:
        arena = mmap.mmap(-1, arena_bytes, flags=mmap.MAP_PRIVATE)
        arena.madvise(mmap.MADV_HUGEPAGE)
        backend = open_cuda(arena, cache_dir, debug_sync=False)
        self.device = backend.device
        self._arena = backend.arena
        self._target = arena_bytes // 2
        self._executor = Executor(backend, arena)

    def time(self, task: RowTask, items: Any, offsets: Any = None) -> Timing:
        return self.time_program(Program.of(task), items, *([] if offsets is None else [offsets]))

    def time_program(self, program: Program, *inputs: Any) -> Timing:
        """The seconds, and the last of the program's results."""
        sources, targets = packed(program.input_sizes, 0), packed(program.output_sizes, self._target)
        for items, source in zip(inputs, sources, strict=True):
            self._arena.copy_out(source.extents[0][0], items.data.ptr, items.nbytes)
        job = WorkerJob(0, program.encoded, [*sources], targets, self.device.memory_bytes)
        seconds, lengths = zip(*(self._compute(job) for _ in range(_REPEATS + 1)), strict=True)
        result = cp.empty(lengths[-1][-1], program.slots[program.outputs[-1]].dtype)
        self._arena.copy_in(result.data.ptr, targets[-1].extents[0][0], result.nbytes)
        cp.cuda.runtime.deviceSynchronize()
        return statistics.median(seconds[1:]), result

    def _compute(self, job: WorkerJob) -> tuple[float, list[int]]:
        marks: list[tuple[Stage, float]] = []
        lengths = self._executor.execute(job, lambda stage: marks.append((stage, time.perf_counter())))
        return sum(end - start for (stage, start), (_, end) in pairwise(marks) if stage == "compute"), lengths
