"""Runs one job within its budget, recovering from exhaustion where that is possible."""

from collections.abc import Callable, Sequence
from functools import partial
from mmap import mmap

from gpu.backend import Backend, Run, Stage
from gpu.errors import OutOfMemory
from gpu.memory.allocator import CheckedAllocator
from gpu.messages import Job
from gpu.planning import need
from gpu.spill.job import run_in_pieces
from gpu.spill.storage import Storage


class Executor:
    def __init__(self, backend: Backend, arena: mmap) -> None:
        self._backend = backend
        self._arena = arena
        self.allocator = CheckedAllocator(backend.memory, backend.device.memory_bytes)
        self.progress = (0, 0.0)  # a job's id, and the share of it that is done
        self.retried = False  # whether the last job took a second attempt

    def execute(self, job: Job, step: Callable[[Stage], None], files: Sequence[int] = ()) -> None:
        """Raises OutOfMemory only from a device that has just proved itself alive."""
        self.retried = False
        if job.task.full_count == 0:
            return
        self.allocator.limit = job.limit
        try:
            self._attempt(job, step, files)
        except OutOfMemory as error:
            if error.resource == "disk":
                raise
            self.retried = True
            self._attempt(job, step, files)  # the first failure gave back all that was cached

    def _attempt(self, job: Job, step: Callable[[Stage], None], files: Sequence[int]) -> None:
        needed = job.workspace.pieces.need if job.workspace else need(job.task, self._backend.device)
        try:
            with self.allocator.lend(needed) as block:
                run = Run(job.sources, job.boundaries, job.targets, block, step)
                if job.workspace:
                    storage = Storage(self._arena, files)
                    run_in_pieces(job.task, run, job.workspace, self._backend, storage, partial(self._advance, job.id))
                else:
                    self._backend.run(job.task, run)
        except (OutOfMemory, MemoryError) as error:
            self.allocator.trim()
            self._backend.probe()
            if isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(self._backend.memory.resource, needed.device_bytes, None) from None

    def _advance(self, id: int, share: float) -> None:
        self.progress = id, share
