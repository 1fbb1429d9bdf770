"""Runs one job within its budget, recovering from exhaustion where that is possible."""

from collections.abc import Callable

from gpu.backend import Backend, Run, Stage
from gpu.errors import OutOfMemory
from gpu.memory.allocator import CheckedAllocator
from gpu.messages import Job
from gpu.planning import need


class Executor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.allocator = CheckedAllocator(backend.memory, backend.device.memory_bytes)

    def execute(self, job: Job, step: Callable[[Stage], None]) -> None:
        """Raises OutOfMemory only from a device that has just proved itself alive."""
        if job.task.result_count == 0:
            return
        self.allocator.limit = job.limit
        try:
            self._attempt(job, step)
        except OutOfMemory:
            self._attempt(job, step)  # the first failure gave back all that was cached

    def _attempt(self, job: Job, step: Callable[[Stage], None]) -> None:
        needed = need(job.task, self._backend.device)
        try:
            with self.allocator.lend(needed) as block:
                self._backend.run(job.task, Run(job.source, job.target, block, step))
        except (OutOfMemory, MemoryError) as error:
            self.allocator.trim()
            self._backend.probe()
            if isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(self._backend.memory.resource, needed.device_bytes, None) from None
