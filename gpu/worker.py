"""The worker process: the only one that touches the device.

Any failure that it does not expect ends the process, since a fresh one is the only cure for a
broken CUDA context. The supervisor starts the next.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from mmap import mmap
from pathlib import Path

from gpu import messages as m
from gpu.backend import Backend
from gpu.channel import SPIN_SECONDS, ParentChannel
from gpu.child import become_child
from gpu.cpu.backend import CpuBackend
from gpu.errors import Cancelled, DeviceError, FileFault, InputMissing, OutOfMemory, Overflow, Refused
from gpu.executor import Executor
from gpu.logs import current_request
from gpu.memory.units import MIB
from gpu.run import Stage

log = logging.getLogger("sortyard.worker")

# CuPy's import makes a cache folder that we never use, and fails if the home folder is read-only.
CUPY_CACHE_DIR = os.path.dirname(__file__)

_IDLE_SECONDS = 1.0  # between probes
_POLL_SECONDS = 0.005
_START_SECONDS = 600.0
_PINNED_AT_ONCE = 64 * MIB  # between two looks for a job
# Rates that no working machine falls below. A step that takes longer has hung.
_SLOWEST_BYTES_PER_SECOND = {"cuda": 100e6, "cpu": 1e6, "disk": 1e6}


class Pulse:
    """Beats for as long as the main thread keeps the deadlines that it sets itself."""

    def __init__(self, channel: ParentChannel[m.ToWorker], timeout: float) -> None:
        self._channel = channel
        self._interval = min(0.25, timeout / 4)
        self.news: Callable[[], m.Heartbeat] = m.Heartbeat
        self.allow(_START_SECONDS)
        threading.Thread(target=self._beat, daemon=True).start()

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _beat(self) -> None:
        parent = os.getppid()
        with suppress(OSError):
            while os.getppid() == parent:
                if time.monotonic() < self._deadline + self._interval:
                    self._channel.send(self.news())
                time.sleep(self._interval)
        os._exit(0)  # even if the main thread is stuck, an orphan must not hold the card


class Worker:
    def __init__(self, channel: ParentChannel[m.ToWorker], backend: Backend, arena: mmap, pulse: Pulse) -> None:
        self._channel = channel
        self._backend = backend
        self._pulse = pulse
        self._executor = executor = Executor(backend, arena)
        self._jobs: deque[m.WorkerJob] = deque()  # the first one is running
        self._files: dict[int, list[int]] = {}  # of each job
        self._cancelled: set[int] = set()
        self._unpinned: deque[tuple[int, int]] = deque()  # fresh pages of the arena
        self._last_poll = 0.0
        self._next_pass = 0.0  # before this, no job passes the running one
        pulse.news = lambda: m.Heartbeat(executor.allocator.used_bytes, *executor.progress, executor.cache.size)

    def serve(self) -> None:
        self._channel.send(m.Ready(self._backend.device))
        while True:
            self._pulse.allow(_IDLE_SECONDS)
            if self._unpinned:
                self._pin_some()
            elif not self._spin() and not self._read_messages(_IDLE_SECONDS):
                self._backend.probe()
            if not self._jobs:
                self._tidy()
            while self._jobs:
                self._run(self._jobs[0])
                self._tidy()

    def _tidy(self) -> None:
        self._executor.allocator.trim_if_stale()
        self._executor.cache.evict_stale()

    def _pin_some(self) -> None:
        start, stop = self._unpinned.popleft()
        if stop - start > _PINNED_AT_ONCE:
            self._unpinned.appendleft((start + _PINNED_AT_ONCE, stop))
        self._backend.pin(start, min(stop, start + _PINNED_AT_ONCE))
        self._read_messages(0)

    def _spin(self) -> bool:
        until = time.perf_counter() + SPIN_SECONDS
        while time.perf_counter() < until:
            if self._read_messages(0):
                return True
        return False

    def _read_messages(self, timeout: float) -> bool:
        messages = self._channel.receive_all(timeout)
        for message in messages:
            if isinstance(message, m.WorkerJob):
                self._jobs.append(message)
                self._files[message.id] = self._channel.receive_files(message.files)
            elif isinstance(message, m.Cancel):
                self._cancelled.update(job.id for job in self._jobs if job.id == message.id)
            elif isinstance(message, m.Forget):
                self._allow_for(self._executor.segments.size_of(message.id))
                self._executor.cache.forget(message.id)
                self._executor.segments.forget(message.id)
            elif isinstance(message, m.Pin):
                self._unpinned += message.spans
            elif isinstance(message, m.Unpin):
                self._unpinned.clear()  # some of those may be going too
                for start, stop in message.spans:
                    self._allow_for(stop - start)
                    self._backend.unpin(start, stop)
                self._channel.send(m.Unpinned(message.id))
        self._last_poll = time.perf_counter()
        return bool(messages)

    def _allow_for(self, size: int, uses_disk: bool = False) -> None:
        self._pulse.allow(size / _SLOWEST_BYTES_PER_SECOND["disk" if uses_disk else self._backend.device.kind])

    def _run(self, job: m.WorkerJob, idle: range | None = None) -> None:
        """With the `idle` memory of the job that it passes, it stays in line if that and the rest are too little."""
        named, files, executor = current_request.set(job.request_id), self._files[job.id], self._executor
        size, uses_disk = _most_between_beats(job), bool(files and job.workspace)
        seconds: dict[str, float] = {}
        stage, since = "allocate", time.perf_counter()

        def account(next_stage: str) -> None:
            nonlocal stage, since
            now = time.perf_counter()
            seconds[stage] = seconds.get(stage, 0.0) + now - since
            stage, since = next_stage, now

        def enter(next_stage: Stage, offered: range = range(0)) -> None:
            nonlocal since
            account(next_stage)
            if since - self._last_poll > _POLL_SECONDS:
                self._read_messages(0)
                executor.cache.evict_stale()
            if job.id in self._cancelled:
                raise Cancelled
            if idle is None and self._jobs[-1].passes == job.id and since > self._next_pass:
                self._give_way(job, offered)
                since = time.perf_counter()
            self._allow_for(size, uses_disk)

        failure: m.Failure | None = None
        lengths: list[int] | None = []
        try:
            self._allow_for(size, uses_disk)
            if idle is None:
                lengths = executor.execute(job, enter, files, lambda offered: enter("compute", offered))
            else:
                lengths = executor.execute_beside(job, enter, files, idle)
        except OutOfMemory as error:
            failure = m.Exhausted(error.resource, error.required, error.available)
        except Overflow as error:
            failure = m.Overflowed(error.index, error.step)
        except Refused as error:
            failure = m.Flawed(error.flaw, error.index)
        except FileFault as error:
            failure = m.FileFailed(str(error))
        except InputMissing:
            failure = m.Missed()
        except Cancelled:
            failure = m.Abandoned()
        account(stage)
        current_request.reset(named)  # not reached after a fault, whose log line needs it
        if lengths is not None:
            self._finish(job, m.Finished(job.id, failure, seconds, 0, executor.retried and idle is None, lengths))

    def _give_way(self, running: m.WorkerJob, idle: range) -> None:
        """The running job then has as much time for itself as the others took, so that it ends."""
        started = time.perf_counter()
        for job in [job for job in self._jobs if job.passes == running.id]:
            self._run(job, idle)
            if job.id not in self._files:  # it has run
                self._next_pass = 2 * time.perf_counter() - started

    def _finish(self, job: m.WorkerJob, outcome: m.Finished) -> None:
        cache = self._executor.cache
        outcome.peak_bytes, outcome.cached_bytes = self._executor.allocator.peak_bytes, cache.size
        if job.cache_keys:
            outcome.cached = [key[0] for key in job.cache_keys.values() if cache.find(key) is not None]
        for descriptor in self._files.pop(job.id):
            os.close(descriptor)
        self._channel.send(outcome)
        self._cancelled.discard(job.id)
        self._jobs.remove(job)


def _most_between_beats(job: m.WorkerJob) -> int:
    """The bytes that may be moved between two signs of life."""
    if job.workspace and "whole" not in (plan := job.workspace.plan).ways:
        return plan.need.block_bytes + plan.room_bytes
    return job.program.slot_bytes


def open_backend(choice: str, arena: mmap, cache_dir: Path, debug_sync: bool) -> Backend:
    if choice == "cpu":
        return CpuBackend(arena)
    os.environ.setdefault("CUPY_CACHE_DIR", CUPY_CACHE_DIR)
    try:
        from gpu.cuda.startup import open_cuda  # late, since CuPy is optional

        return open_cuda(arena, cache_dir, debug_sync)
    except (ImportError, DeviceError) as error:
        reason = str(error).strip()
        if isinstance(error, ModuleNotFoundError):
            reason += "; install Sortyard's cu12 or cu13 extra"
        if choice == "cuda":
            raise DeviceError(f"CUDA cannot be used: {reason}") from error
        log.warning("USING THE CPU, which is far slower, because CUDA cannot be used: %s", reason)
        return CpuBackend(arena)


def main(opener: Callable[[str, mmap, Path, bool], Backend] = open_backend) -> None:
    become_child()
    channel = ParentChannel[m.ToWorker](m.ToWorker)
    try:
        start = channel.receive()
        assert isinstance(start, m.Start)
        pulse = Pulse(channel, start.heartbeat_timeout)
        arena = mmap(start.arena_fd, 0)
        backend = opener(start.device, arena, Path(start.cache_dir), start.debug_sync)
        Worker(channel, backend, arena, pulse).serve()
    except ConnectionError:
        os._exit(0)
    except Exception as error:
        if not isinstance(error, DeviceError):
            log.exception("the worker failed")
        with suppress(OSError):
            channel.send(m.Dying(str(error) or repr(error), isinstance(error, DeviceError)))
        os._exit(1)  # CUDA's exit handlers can hang on a broken context


if __name__ == "__main__":
    main()
