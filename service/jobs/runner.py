"""Runs asynchronous jobs, a few at a time, so that those that wait hold no memory."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import Context
from functools import partial
from itertools import count

from gpu.logs import current_request
from service.cluster.api.link import JOBS_AT_ONCE
from service.core.errors import Problem, timed_out
from service.core.metrics import Metrics
from service.core.tenants import current_tenant
from service.engine.engine import Engine
from service.engine.reporting import report_problem
from service.engine.request import JobRequest, Reply, RunnerFactory, dataset_reply
from service.jobs.job import Job
from service.jobs.store import JobStore, set_reply, small_reply
from service.memory.admission import Claim, current_claim
from service.storage.catalogue import JobRecord
from service.storage.sources import ContentSource, RawLayout
from service.workers.fairness import FairSemaphore
from service.workers.queue import QueueTicket

log = logging.getLogger("sortyard")

# One loads or saves while another computes.
_AT_ONCE = 2
# A job that was running at this many of the server's crashes is taken for their cause.
_MOST_INTERRUPTIONS = 5
# From this many on, jobs run one at a time, so that the guilty one does not take others with it.
_SUSPECT_FROM = 2
# A larger result is a file, since rows are held in memory.
_ROW_BYTES = 2048
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0


class JobRunner:
    def __init__(self, engine: Engine, store: JobStore, runner_for: RunnerFactory) -> None:
        self._engine, self._runner_for = engine, runner_for
        self.queue, self.arena, self.datasets = engine.queue, engine.arena, engine.datasets
        self._turns = FairSemaphore(_AT_ONCE)
        self._cluster_turns = FairSemaphore(JOBS_AT_ONCE)  # they run long, and use none of this server's memory
        self._suspects = asyncio.Lock()
        self.store = store
        self.admitting = asyncio.Lock()

    def resume(self) -> None:
        """Those that an earlier process acknowledged keep their places, however small the queue now is."""
        for job in self.store.unfinished():
            tenant = self._engine.tenants[job.record.owner]
            self.start(job, QueueTicket(self._engine.queue, tenant, is_promised=True))

    async def check(self, request: JobRequest) -> None:
        with ExitStack() as held:
            await self._runner_for(request, held).check()

    def start(self, job: Job, ticket: QueueTicket) -> None:
        job.ticket = ticket
        job.task = asyncio.create_task(self._live(job, ticket), context=Context())

    async def cancel(self, job: Job) -> None:
        """Returns once it has finished, which it may have done by succeeding."""
        assert job.task is not None
        await asyncio.sleep(0)  # a task that has not begun would not see its cancellation
        if not job.is_delivering and not job.is_cancelled:
            job.task.cancel()
        job.is_cancelled = True
        await asyncio.wait([job.task])

    async def stop(self) -> None:
        """Unfinished jobs run at the next start."""
        tasks = [job.task for job in self.store.unfinished() if job.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.store.close()

    async def _live(self, job: Job, ticket: QueueTicket) -> None:
        current_tenant.set(ticket.tenant)
        current_request.set(job.record.id)
        interruptions, outcome = job.record.interruptions, None
        with ticket:
            try:
                outcome = await self._outcome(job, ticket)
            except asyncio.CancelledError:
                if not job.is_cancelled:
                    await self._count(job, interruptions)  # an orderly stop is not held against it
                    raise
            job.is_delivering = True
            await self.store.finish(job, outcome)
            _report(self._engine.metrics, job.record, outcome)
        job.ticket = None

    async def _count(self, job: Job, interruptions: int) -> None:
        """Stores the number that will stand if the server dies now. A full disk is no reason to fail the job."""
        if job.record.interruptions != interruptions:
            job.record.interruptions = interruptions
            with suppress(Problem):
                await self.store.save(job)

    async def _outcome(self, job: Job, ticket: QueueTicket) -> Reply | Problem:
        record = job.record
        try:
            ticket.priority = job.options.priority
            if record.started_at is not None:
                job.is_delivering = True
                if delivered := await self._delivered_before(job):
                    return delivered
                _may_be_cancelled_again(job)
            if record.interruptions >= _MOST_INTERRUPTIONS:
                detail = f"The server died {record.interruptions} times while it ran this job. See its log."
                return Problem("worker_crashed", detail)
            return await self._keep_trying(job, ticket)
        except Problem as problem:
            return problem
        except Exception:
            log.exception("job %s failed", record.id)
            return Problem("internal", "The server hit a fault of its own. Report it with the job's id.")

    async def _keep_trying(self, job: Job, ticket: QueueTicket) -> Reply:
        """Through passing shortages, until the deadline."""
        engine, record, now = self._engine, job.record, asyncio.get_running_loop().time
        seconds, interruptions = job.options.timeout, record.interruptions
        shortage = None
        # Later tries count only once admitted, so that a job that waits for memory does not keep writing.
        once_admitted = partial(self._count, job, interruptions + 1)
        due = seconds and now() + record.created_at + seconds - time.time()
        try:
            async with asyncio.timeout_at(due) as deadline:
                await engine.started.wait()
                for tries in count():
                    try:
                        async with self._turn(job, ticket, is_suspect=interruptions >= _SUSPECT_FROM):
                            if due is None or now() + engine.settings.job_timeout < due:
                                seconds, due = engine.settings.job_timeout, now() + engine.settings.job_timeout
                                deadline.reschedule(due)
                            if not tries:
                                record.started_at, record.interruptions = time.time(), interruptions + 1
                                await self.store.save(job)
                            return await self._attempt(job, ticket, deadline, once_admitted)
                    except Problem as problem:
                        if "Retry-After" not in problem.headers:
                            raise
                        shortage = problem
                    await self.store.files.remove(record, "result")
                    await self._count(job, interruptions)  # a crash between its tries is not held against it
                    _may_be_cancelled_again(job)
                    deadline.reschedule(due)
                    await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(tries, 8), _LONGEST_DELAY) * random.uniform(1, 2))
        except TimeoutError:
            if shortage and not job.is_running and shortage.status != 503:
                raise shortage from None
        raise timed_out(seconds or 0)

    async def _attempt(
        self, job: Job, ticket: QueueTicket, deadline: asyncio.Timeout, once_admitted: Callable[[], Awaitable[None]]
    ) -> Reply:
        record, files = job.record, self.store.files
        job.is_running, ticket.progress = True, 0.0
        current_claim.set(Claim(self.arena.admission, record.owner))
        try:
            with ExitStack() as held:
                saved = None
                if record.layout is not None:
                    dtype, shape, value_dtype, *compression = json.loads(record.layout)
                    file = held.enter_context(await files.open(record, "input"))
                    source = ContentSource(file, record.media_type, *compression)
                    saved = source, RawLayout(dtype, shape and tuple(shape), value_dtype)
                request = JobRequest(job.options, ticket.tenant, record.accept, record.root_path, ticket, None, saved)
                request = request._replace(dataset_id=job.dataset_id, once_admitted=once_admitted)
                runner = self._runner_for(request._replace(before_publishing=partial(self._note_publishing, job)), held)
                await runner.compute()
                job.is_delivering = True
                deadline.reschedule(None)
                reply = await runner.deliver()
                stays = job.options.store or job.options.out_path is not None
                if not isinstance(reply.body, bytes) or (len(reply.body) > _ROW_BYTES and not stays):
                    await files.save(record, "result", reply.body)
                return reply
        except Problem:
            job.is_running = False
            raise

    async def _note_publishing(self, job: Job, identity: str, reply: Reply) -> None:
        job.record.published_file = identity
        set_reply(job, reply)
        await self.store.save(job)

    async def _delivered_before(self, job: Job) -> Reply | None:
        """If the server died just after the answer was stored or published, running again would do it twice."""
        engine, record, path = self._engine, job.record, job.options.out_path
        with suppress(Problem):
            if job.options.store:
                return dataset_reply(engine.datasets.find(record.owner, job.dataset_id).describe(), record.root_path)
            if path is not None and (identity := record.published_file):
                is_there = await engine.paths.was_published(path, job.options.writes_folder, identity)
                return small_reply(job) if is_there else None
        return None

    @asynccontextmanager
    async def _turn(self, job: Job, ticket: QueueTicket, is_suspect: bool) -> AsyncIterator[None]:
        engine, since = self._engine, time.monotonic() - (time.time() - job.record.created_at)
        turns = self._cluster_turns if job.options.cluster else self._turns
        async with (
            self._suspects if is_suspect else nullcontext(),
            turns.take(job.record.owner, ticket.priority, since),
        ):
            if engine.readiness.draining:
                await asyncio.Future()  # until it is stopped, to run after the restart
            engine.readiness.open_requests += 1  # so that a drain waits for it
            try:
                yield
            finally:
                engine.readiness.open_requests -= 1


def _report(metrics: Metrics, record: JobRecord, outcome: object) -> None:
    metrics.jobs_finished.labels(record.state).inc()
    seconds = round((record.finished_at or 0) - record.created_at, 6)
    fields = {"job": record.route, "state": record.state, "tenant": record.owner, "seconds": seconds}
    if isinstance(outcome, Problem):
        report_problem(metrics, f"{record.route} job", outcome, fields)
    else:
        log.info("%s job %s", record.route, record.state, extra={"fields": fields})


def _may_be_cancelled_again(job: Job) -> None:
    """After a delivery that did not happen, a cancellation that came meanwhile takes effect."""
    job.is_delivering = False
    if job.is_cancelled:
        raise asyncio.CancelledError
