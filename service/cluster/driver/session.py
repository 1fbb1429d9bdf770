"""One job's connection to the scheduler."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.client import FutureCancelledError

from service.cluster.dask_setup import PLUGIN, RESOURCE, TaskFailed
from service.cluster.security import security_for
from service.errors import Problem, StartupError
from sortyard import __version__

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60
# Long enough for a worker to be started again.
_WORKERLESS_SECONDS = 60
_LOOK_SECONDS = 0.005
# A worker fetches the input of every task that it is given, so it is given only the next few.
_TASKS_PER_THREAD = 2
_PRIORITIES = {"high": 1, "normal": 0, "low": -1}


def _lost() -> Problem:
    return Problem("not_ready", "The connection to the cluster's scheduler was lost. Try again once it is back.")


class Session:
    def __init__(self, scheduler: str, report: Callable[[float], None]) -> None:
        self._report = report
        self._progress = 0.0
        self._token, self._numbers = f"0{secrets.token_hex(8)}", count()
        self._seen_workers_at = time.monotonic()
        self.priority = "normal"
        try:
            security = security_for(scheduler, "client")
            self._client = Client(scheduler, security=security, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, StartupError) as error:
            cause = error.__cause__ or error
            detail = f"The cluster's scheduler cannot be reached: {cause}. Check it and SORTYARD_CLUSTER."
            raise Problem("not_ready", detail) from None
        try:
            if not (workers := self._workers()):
                raise _no_workers()
        except Problem:
            self.close()
            raise
        self.workers = len(workers)
        self.threads = sum(worker["nthreads"] for worker in workers)
        self.part_bytes: int = min(worker[PLUGIN]["part_bytes"] for worker in workers)
        self.device = "cuda" if all(worker[PLUGIN]["device"] == "cuda" for worker in workers) else "cpu"

    def close(self) -> None:
        self._client.close()

    def check(self) -> None:
        """Dask would wait for ever for a worker. Call this now and then, from another thread."""
        if self._workers():
            self._seen_workers_at = time.monotonic()
        elif time.monotonic() - self._seen_workers_at > _WORKERLESS_SECONDS:
            raise _no_workers()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self.submit_each(function, function.__name__, [arguments])[0]

    def submit_each(self, function: Callable[..., Any], name: str, calls: list[tuple[Any, ...]]) -> list[Future]:
        """What is submitted earlier runs earlier."""
        if self._client.status != "running":
            raise _lost()
        keys = [f"{name}-{self._token}-{next(self._numbers)}" for _ in calls]
        rules = {"resources": {RESOURCE: 1}, "priority": _PRIORITIES[self.priority], "fifo_timeout": "0 ms"}
        return list(self._client.map(function, *zip(*calls, strict=True), key=keys, **rules)) if calls else []

    def results(self, tasks: Iterable[Future], total: int, until: float | None = None) -> list[Any]:
        """Small ones. Each is fetched at once, so it is not computed again if its worker dies."""
        found: dict[int, Any] = {}
        for some in self._finishing(tasks, total, until):
            try:
                found |= self._client.gather(some)
            except Exception as error:  # it was lost, and failed when it ran again
                raise _explained(error) from None
        return [found[at] for at in range(total)]

    def finished(self, tasks: Iterable[Future], total: int, until: float | None = None) -> list[Future]:
        """For results that stay on the workers."""
        found = {at: task for some in self._finishing(tasks, total, until) for at, task in some.items()}
        return [found[at] for at in range(total)]

    def _finishing(self, tasks: Iterable[Future], total: int, until: float | None) -> Iterator[dict[int, Future]]:
        """Draws on `tasks` as workers need more, and raises the failure of the first of them that fails."""
        since, waiting, running, done = self._progress, enumerate(tasks), dict[int, Future](), 0
        failure = None
        while True:
            while not failure and len(running) < _TASKS_PER_THREAD * self.threads and (drawn := next(waiting, None)):
                running[drawn[0]] = drawn[1]
            if not running:
                break
            if not (ended := {at: task for at, task in running.items() if task.status not in ("pending", "lost")}):
                time.sleep(_LOOK_SECONDS)
                continue
            running = {at: task for at, task in running.items() if at not in ended}
            if failed := [at for at, task in ended.items() if task.status in ("error", "cancelled")]:
                failure = _failure_of(ended[min(failed)])
                running = {at: task for at, task in running.items() if at < min(failed)}
            elif not failure:
                yield ended
                done += len(ended)
                if until is not None:
                    self._progress = since + (until - since) * done / total
                    self._report(self._progress)
        if failure:
            raise failure

    def _workers(self) -> list[dict[str, Any]]:
        client = self._client
        if client.status != "running":
            raise _lost()
        try:
            found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=_ANSWER_SECONDS)
        except (Exception, asyncio.CancelledError):  # a client that is closing fails in many ways
            raise _lost() from None
        return [worker for worker in found["workers"].values() if RESOURCE in worker["resources"]]


def _no_workers() -> Problem:
    detail = f"The cluster has no workers of Sortyard {__version__}. Start some with `sortyard worker`, and try again."
    return Problem("not_ready", detail)


def _failure_of(task: Future) -> BaseException:
    return _lost() if task.status == "cancelled" else _explained(task.exception())


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, TaskFailed):
        return error.problem()
    if isinstance(error, KilledWorker):
        name = str(error.last_worker.name)
        detail = f"Workers kept dying while they had one task of this job, last of all {name}. See their logs."
        return Problem("worker_crashed", detail, worker=name)
    return _lost() if isinstance(error, FutureCancelledError | ConnectionError) else error
