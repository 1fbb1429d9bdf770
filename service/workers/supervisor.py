"""Keeps one live worker behind the queue."""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import count
from typing import Literal, get_args

from gpu import messages as m
from gpu.planning import Device
from service.core.errors import Problem, StartupError, out_of_memory
from service.core.settings import Settings
from service.memory.spans import Span
from service.workers.launch import WORKER_MODULE
from service.workers.process import Child
from service.workers.queue import JobQueue

log = logging.getLogger("sortyard.supervisor")

Death = Literal["device_error", "hang", "out_of_memory", "signal", "exit", "spawn"]

_TICK_SECONDS = 0.1
_IMPORT_SECONDS = 60.0  # a starting worker cannot beat until Python has loaded it
_DYING_SECONDS = 30.0  # a process stuck in the driver survives even SIGKILL
_STABLE_SECONDS = 30.0  # a worker that was ready this long ends a run of failures
_MOST_JOB_STRIKES = 5
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 30.0


class Supervisor:
    def __init__(self, settings: Settings, queue: JobQueue, on_device: Callable[[Device], None]) -> None:
        self._settings = settings
        self._queue = queue
        self._on_device = on_device
        self._device: Device | None = None
        self._worker: Child | None = None
        self._ready_since: float | None = None
        self._silent_seconds = 0.0
        self._last_words = ""
        self._death: Death | None = None
        # Deaths in a row. Those under a job are the job's: they slow restarts, but never exhaust them.
        self._failures = 0
        self._job_deaths = 0
        self._unpins: dict[int, asyncio.Future[None]] = {}
        self._spawned = asyncio.Event()
        self._unpin_ids = count()
        self.state: Literal["starting", "ready", "replacing", "failed"] = "starting"
        self.cause = ""  # of the last death
        self.restarts_by_cause: dict[Death, int] = dict.fromkeys(get_args(Death), 0)
        self.used_bytes = 0
        self.peak_bytes = 0
        self.cached_bytes = 0

    @property
    def restarts(self) -> int:
        return sum(self.restarts_by_cause.values())

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def trouble(self) -> str:
        """Why there is no worker."""
        if self.state == "starting":
            return "The server is starting. Try again shortly."
        if self.state == "failed":
            return f"The worker cannot be brought back: {self.cause}. Check the device and restart."
        return f"The worker is being replaced: {self.cause}. Try again shortly."

    async def run(self, arena_fd: int) -> None:
        """Runs until cancelled. Raises StartupError if the very first worker does not come up."""
        try:
            while True:
                death = await self._live_one_life(arena_fd)
                if self._device is None:
                    raise StartupError(f"the worker did not start: {self.cause}")
                log.error("replacing the worker: %s", self.cause)
                if self._failures > self._settings.max_restarts:
                    self._give_up()
                elif self.state != "failed":
                    self.state = "replacing"
                # Even after giving up it keeps trying, for hosts where nothing acts on /healthz.
                if (strikes := self._failures + min(self._job_deaths, _MOST_JOB_STRIKES)) > 1:
                    await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(strikes - 2, 16), _LONGEST_DELAY))
                self.restarts_by_cause[death] += 1
        finally:
            if self._worker:
                self._worker.kill()
                await asyncio.wait([self._worker.exited], timeout=_DYING_SECONDS)

    async def spawned(self) -> None:
        """Returns once the first worker has been told to start, or could not be."""
        await self._spawned.wait()

    def pin(self, spans: list[Span]) -> None:
        """The worker does so while it has nothing else to do."""
        if worker := self._card_worker:
            worker.send(m.Pin(spans))

    async def unpin(self, spans: list[Span]) -> None:
        """Returns once no worker has those arena pages pinned."""
        if worker := self._card_worker:
            number = next(self._unpin_ids)
            done = self._unpins[number] = asyncio.get_running_loop().create_future()
            worker.send(m.Unpin(number, spans))
            await asyncio.shield(done)

    def forget(self, id: str) -> None:
        """A dataset or a segment is gone."""
        if worker := self._card_worker:
            worker.send(m.Forget(id))

    @property
    def _card_worker(self) -> Child | None:
        return self._worker if self._ready_since is not None and self._device and self._device.kind == "cuda" else None

    async def _live_one_life(self, arena_fd: int) -> Death:
        settings = self._settings
        self._silent_seconds, self._last_words, self._death = 0.0, "", None
        try:
            worker = self._worker = await Child.spawn(WORKER_MODULE, arena_fd, m.FromWorker, self._receive)
        except OSError as error:
            self.cause = f"it could not be started: {error}"
            self._failures += 1
            return "spawn"
        finally:
            self._spawned.set()
        # A replacement never falls back to the CPU: plans and budgets were made for the card.
        device = self._device.kind if self._device else settings.device
        worker.send(m.Start(device, arena_fd, str(settings.cache_dir), settings.debug_sync, settings.heartbeat_timeout))
        await self._watch(worker)

        self.cause = self._last_words or worker.exited.result()
        if self._ready_since is not None and time.monotonic() - self._ready_since > _STABLE_SECONDS:
            self._failures = self._job_deaths = 0
        if self._queue.busy:
            self._job_deaths += 1
        else:
            self._failures += 1
        self._worker, self._ready_since, self.used_bytes, self.cached_bytes = None, None, 0, 0
        while self._unpins:
            self._unpins.popitem()[1].set_result(None)
        if worker.killed_for_memory:
            self._queue.detach(out_of_memory("host", None, None, retryable=False))
            return "out_of_memory"
        detail = f"The worker died twice while running this job: {self.cause}. See the server's log."
        self._queue.detach(Problem("worker_crashed", detail))
        return self._death or ("signal" if worker.signalled else "exit")

    async def _watch(self, worker: Child) -> None:
        dying_seconds = 0.0
        # Silence is counted in ticks, so a pause of this process is not held against the worker.
        while not (await asyncio.wait([worker.exited], timeout=_TICK_SECONDS))[0]:
            self._silent_seconds += _TICK_SECONDS
            patience = self._settings.heartbeat_timeout + (_IMPORT_SECONDS if self._ready_since is None else 0)
            if self._silent_seconds > patience and not worker.ending:
                self._last_words, self._death = f"it gave no heartbeat for {patience:g} s", "hang"
                worker.kill()
            if worker.ending:
                dying_seconds += _TICK_SECONDS
                if self.state == "ready":
                    self.state = "replacing"
            if dying_seconds > _DYING_SECONDS and self.state != "failed":
                self.cause = "it does not exit"
                self._give_up()

    def _give_up(self) -> None:
        self.state = "failed"
        self._queue.refuse(self.trouble)

    def _receive(self, message: m.FromWorker) -> None:
        self._silent_seconds = 0.0
        if isinstance(message, m.Finished):
            self._failures = self._job_deaths = 0
            self.peak_bytes, self.cached_bytes = max(self.peak_bytes, message.peak_bytes), message.cached_bytes
            self.used_bytes = 0 if self._queue.is_running(message.id) else self.used_bytes
            self._queue.finish(message)
        elif isinstance(message, m.Heartbeat):
            self.used_bytes = message.used_bytes if self._queue.busy else 0
            self.peak_bytes, self.cached_bytes = max(self.peak_bytes, message.used_bytes), message.cached_bytes
            self._queue.advance(message.job, message.progress)
        elif isinstance(message, m.Unpinned):
            self._unpins.pop(message.id).set_result(None)
        elif isinstance(message, m.Dying):
            self._last_words, self._death = message.reason, "device_error" if message.is_device_error else "exit"
        elif self._worker:
            self._device = message.device
            self._on_device(message.device)
            self.state, self._ready_since = "ready", time.monotonic()
            self._queue.attach(self._worker)
