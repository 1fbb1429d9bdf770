"""The long-lived parts that run jobs on one machine, started and stopped together."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gpu.memory.host import HostMemory
from gpu.memory.units import MIB
from gpu.planning import Device
from service.core.errors import Problem
from service.core.metrics import Metrics
from service.core.settings import Settings
from service.core.tenants import Tenants
from service.engine.dispatch import Dispatcher
from service.engine.readiness import Readiness
from service.engine.reservation import Resources
from service.memory.arena import Arena
from service.memory.budgets import Budgets
from service.memory.segments import Segments
from service.storage.data_root import DataRoot
from service.storage.disk import DiskBudget
from service.storage.objects import ObjectStore
from service.storage.paths import Paths
from service.storage.scratch import Scratch
from service.storage.state import StateFolder
from service.storage.store import DatasetStore
from service.workers.helper_pool import HelperPool
from service.workers.queue import JobQueue
from service.workers.supervisor import Supervisor

log = logging.getLogger("sortyard")

_HOUSEKEEPING_SECONDS = 1.0


@dataclass
class Usage:
    limit_bytes: int
    used_bytes: int
    peak_bytes: int


class Engine:
    supervision: asyncio.Task[None]  # ends only if the first worker fails

    def __init__(
        self, settings: Settings, keys: int = 0, keeps_state: bool = True, arena_fd: int | None = None
    ) -> None:
        self.settings = settings
        root = DataRoot(settings)
        self.tenants = Tenants(settings, keys)
        self.disk = DiskBudget(settings.disk_limit)
        self.state: StateFolder | None = None
        unreadable = False
        try:
            self.state = StateFolder(settings.state_dir) if keeps_state else None
        except OSError as error:
            log.warning("durable datasets and jobs are off; set SORTYARD_STATE_DIR to a writable folder: %s", error)
            folder = settings.state_dir
            is_closed = os.path.isdir(folder) and not os.access(folder, os.X_OK)
            unreadable = is_closed or os.path.exists(folder / "catalogue.sqlite")
        self.queue = JobQueue(settings.queue_size)
        self.supervisor = Supervisor(settings, self.queue, self._meet)
        self.datasets = DatasetStore(self.state, self.disk, self.tenants, unreadable, self.supervisor.forget)
        self.readiness = Readiness(self.supervisor)
        self.metrics = Metrics()
        self.dispatcher = Dispatcher(self.queue, self.metrics)
        self.started = asyncio.Event()
        self._host = HostMemory()
        self.arena = Arena(self._host, self.supervisor, arena_fd, settings.memory_wait)
        self.segments = Segments(self.arena, self.supervisor.forget, settings.upload_timeout)
        self._helpers = HelperPool(self.arena)
        self.paths = Paths(root, ObjectStore(settings, self.arena, self._helpers), self.arena)
        self._scratch = Scratch(settings.state_dir, self.disk)
        self._resources: Resources | None = None

    @property
    def resources(self) -> Resources:
        """The budgets depend on the device, so there are none until the first worker has reported."""
        if self._resources is None:
            raise Problem("not_ready", self.supervisor.trouble)
        return self._resources

    def usage(self) -> dict[str, Usage]:
        worker, arena, disk = self.supervisor, self.arena, self.disk
        disk_limit = disk.used_bytes - disk.scratch_bytes + self._scratch.capacity_bytes
        return {
            "device": Usage(self.resources.budgets.device_bytes, worker.used_bytes, worker.peak_bytes),
            "host": Usage(arena.limit, arena.used_bytes, arena.peak_bytes),
            "disk": Usage(disk_limit, disk.used_bytes, disk.peak_bytes),
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.supervision = asyncio.create_task(self.supervisor.run(self.arena.fd))
        chores = self.datasets.delete_expired, self.arena.release_spare, self._scratch.refresh
        tasks = [self.supervision, asyncio.create_task(keeping_house(*chores))]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, self._helpers.close(), return_exceptions=True)
            self.arena.close()
            if self.state:
                self.state.close()

    async def wait_started(self) -> None:
        """Raises StartupError if the first worker does not come up."""
        started = asyncio.create_task(self.started.wait())
        await asyncio.wait([started, self.supervision], return_when=asyncio.FIRST_COMPLETED)
        if started.cancel():
            await self.supervision

    def _meet(self, device: Device) -> None:
        if self._resources:
            return
        scratch = self._scratch
        budgets = Budgets.choose(self.settings, device, self._host.total_bytes(), lambda: scratch.capacity_bytes)
        self._resources = Resources(budgets, self.arena, scratch, self._helpers)
        self.arena.admission.limit = budgets.host_bytes
        self.tenants.share_out(budgets.host_bytes, self.disk.used_bytes + scratch.capacity_bytes)
        self.started.set()
        log.info(
            "ready on %s (%s; SORTYARD_DEVICE=%s), with budgets of %d MiB device and %d MiB host",
            *(device.kind.upper(), device.name, self.settings.device),
            *(budgets.device_bytes // MIB, budgets.host_bytes // MIB),
        )


async def keeping_house(*chores: Callable[[], Awaitable[None]]) -> None:
    """Until cancelled."""
    while True:
        await asyncio.sleep(_HOUSEKEEPING_SECONDS)
        try:
            for chore in chores:
                await chore()
        except Exception:
            log.exception("housekeeping failed")
