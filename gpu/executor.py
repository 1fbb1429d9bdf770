"""Runs one job within its budget, recovering from exhaustion where that is possible."""

from collections.abc import Callable, Sequence
from functools import partial
from mmap import mmap

from gpu.backend import Backend
from gpu.errors import InputMissing, OutOfMemory
from gpu.memory.allocator import CheckedAllocator, Need
from gpu.memory.cache import CacheKey, DeviceCache
from gpu.messages import WorkerJob
from gpu.places import Extents
from gpu.planning import cost, need
from gpu.run import Run, Stage
from gpu.segment_table import SegmentTable
from gpu.spill.stepwise import run_stepwise
from gpu.steps import run_whole
from gpu.storage import Storage
from gpu.tasks import Copy

Enter = Callable[[Stage], None]


class Executor:
    def __init__(self, backend: Backend, arena: mmap) -> None:
        self._backend = backend
        self._arena = arena
        self._spare: tuple[int, Need] | None = None  # a block for the jobs that pass the running one
        self.allocator = CheckedAllocator(backend.memory, backend.device.memory_bytes)
        self.cache = DeviceCache(self.allocator)
        self.segments = SegmentTable(backend, arena)
        self.progress = (0, 0.0)  # a job's id, and the share of it that is done
        self.retried = False  # whether the last job took a second attempt

    def execute(
        self, job: WorkerJob, enter: Enter, files: Sequence[int] = (), offer: Callable[[range], None] | None = None
    ) -> list[int]:
        """Returns the outputs' lengths. Raises OutOfMemory only from a device that has just proved itself alive."""
        self.retried = False
        if job.program.is_empty:
            return job.program.output_lengths
        self.allocator.limit = job.limit
        try:
            return self._attempt(job, enter, files, offer)
        except OutOfMemory as error:
            if error.resource == "disk":
                raise
            self.retried = True
            return self._attempt(job, enter, files, offer)  # the first failure gave back all that was cached

    def execute_beside(self, job: WorkerJob, enter: Enter, files: Sequence[int], idle: range) -> list[int] | None:
        """While another job stands still, which has no use for the `idle` addresses. None if there is no memory."""
        if job.program.is_empty:
            return job.program.output_lengths
        needed = self._need(job)
        block = idle.start if needed.device_bytes <= len(idle) else self._spare_block(needed)
        try:
            return None if block is None else self._run(job, Run(job.sources, job.targets, block, enter), files, False)
        except MemoryError:
            self._backend.probe()
            return None

    def _need(self, job: WorkerJob) -> Need:
        return job.workspace.plan.need if job.workspace else need(job.program, self._backend.device)

    def _attempt(
        self, job: WorkerJob, enter: Enter, files: Sequence[int], offer: Callable[[range], None] | None
    ) -> list[int]:
        needed = self._need(job)
        for key in job.cache_keys.values():
            self.cache.find(key)  # so that others are evicted first
        try:
            with self.allocator.lend(needed) as block:
                try:
                    run = Run(job.sources, job.targets, block, enter, offer=offer)
                    return self._run(job, run, files, adds_to_cache=not self.retried)
                finally:
                    self._drop_spare()
        except (OutOfMemory, MemoryError) as error:
            self.allocator.trim()
            self.cache.clear()
            self._backend.probe()
            if isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(self._backend.memory.resource, needed.device_bytes, None) from None

    def _run(self, job: WorkerJob, run: Run, files: Sequence[int], adds_to_cache: bool) -> list[int]:
        if job.workspace:
            storage, advance = Storage(self._arena, files), partial(self._advance, job.id)
            return run_stepwise(job.program, run, job.workspace, self._backend, storage, advance)
        if job.segments:
            run = self.segments.reached(run, job.segments, files)
        if not job.cache_keys:
            return run_whole(job.program, run, self._backend)
        with self.cache.using(job.cache_keys.values()):
            sources = list(run.sources)
            for number, key in job.cache_keys.items():
                if (address := self._cached(job, run, number, key, adds_to_cache)) is not None:
                    sources[number] = Extents.resident(address, key[2])
            return run_whole(job.program, run._replace(sources=sources), self._backend)

    def _cached(self, job: WorkerJob, run: Run, number: int, key: CacheKey, adds: bool) -> int | None:
        def fill(address: int) -> None:
            copying = run._replace(sources=[run.sources[number]], targets=[Extents.resident(address, key[2])])
            self._backend.run(Copy(slot=job.program.slots[number]), copying)

        if (address := self.cache.find(key)) is None and key[0] in job.only_cached:
            raise InputMissing
        if address is not None or not adds:
            return address
        size = cost(key[2], 0, self._backend.device).block_bytes
        return self.cache.add(key, Need(size, size), fill)

    def _spare_block(self, needed: Need) -> int | None:
        """It is kept until the long job ends, since freeing it waits for all that the card is doing."""
        if self._spare is None or self._spare[1].block_bytes < needed.block_bytes:
            self._drop_spare()
            if (address := self.allocator.take(needed)) is None:
                return None
            self._spare = address, needed
        return self._spare[0]

    def _drop_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            self.allocator.give_back(*spare)

    def _advance(self, id: int, share: float) -> None:
        self.progress = id, share
