"""Runs asynchronous jobs, a few at a time, so that those that wait hold no memory."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from itertools import count

from gpu.logs import current_request
from service.call import Call, Outcome
from service.errors import Problem, timed_out
from service.fair_line import FairLine
from service.holding import opened_in_thread
from service.jobs.job import Job
from service.jobs.store import JobStore, set_outcome, small_outcome
from service.outcomes import record_job
from service.pipeline import Pipeline
from service.queue import Place
from service.responses import dataset_outcome
from service.runtime import Runtime
from service.sources import RawLayout, Stored
from service.tenants import current_tenant

log = logging.getLogger("sortyard")

# One loads or saves while another computes.
_AT_ONCE = 2
# A job that was running at this many of the server's crashes is taken for their cause.
_MOST_INTERRUPTIONS = 5
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0


class JobRunner:
    def __init__(self, runtime: Runtime, store: JobStore) -> None:
        self._runtime = runtime
        self._line = FairLine[asyncio.Future[None]]()
        self._turns = 0
        self.store = store
        self.admitting = asyncio.Lock()

    def resume(self) -> None:
        """Those that an earlier process acknowledged keep their places, however small the queue now is."""
        for job in self.store.unfinished():
            tenant = self._runtime.tenants[job.record.owner]
            self.start(job, Place(self._runtime.queue, tenant, is_promised=True))

    def start(self, job: Job, place: Place) -> None:
        job.place = place
        job.task = asyncio.create_task(self._live(job, place), context=Context())

    async def cancel(self, job: Job) -> None:
        """Returns once it has finished, which it may have done by succeeding."""
        assert job.task is not None
        await asyncio.sleep(0)  # a task that has not begun would not see its cancellation
        if not job.is_delivering and not job.is_cancelled:
            job.is_cancelled = True
            job.task.cancel()
        await asyncio.wait([job.task])

    async def stop(self) -> None:
        """Unfinished jobs run at the next start."""
        tasks = [job.task for job in self.store.unfinished() if job.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.store.close()

    async def _live(self, job: Job, place: Place) -> None:
        current_tenant.set(place.tenant)
        current_request.set(job.record.id)
        interruptions, outcome = job.record.interruptions, None
        with place:
            try:
                outcome = await self._outcome(job, place)
            except asyncio.CancelledError:
                if not job.is_cancelled:
                    await self._put_back(job, interruptions)
                    raise
            job.is_delivering = True
            await self.store.finish(job, outcome)
            record_job(self._runtime.metrics, job.record, outcome)
        job.place = None

    async def _put_back(self, job: Job, interruptions: int) -> None:
        """An orderly stop is not held against a job."""
        if job.record.interruptions != interruptions:
            job.record.interruptions = interruptions
            with suppress(Problem):
                await self.store.save(job)

    async def _outcome(self, job: Job, place: Place) -> Outcome | Problem:
        record, timeout, shortage = job.record, None, None
        try:
            place.priority, timeout = job.options.priority, job.options.timeout
            if record.interruptions and (delivered := await self._delivered_before(job)):
                return delivered
            if record.interruptions >= _MOST_INTERRUPTIONS:
                detail = f"The server died {record.interruptions} times while it ran this job. See its log."
                return Problem("worker_crashed", detail)
            async with asyncio.timeout(timeout and record.created_at + timeout - time.time()) as deadline:
                await self._runtime.started.wait()
                for tries in count():
                    try:
                        async with self._turn(job, place):
                            if not tries:
                                timeout = await self._begin(job, deadline) or timeout
                            return await self._attempt(job, place, deadline)
                    except Problem as problem:
                        if "Retry-After" not in problem.headers or job.is_delivering or problem.is_lasting:
                            raise
                        shortage = problem
                    await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(tries, 8), _LONGEST_DELAY) * random.uniform(1, 2))
                raise AssertionError("unreachable")
        except TimeoutError:
            return shortage if shortage and not job.is_running and shortage.status != 503 else timed_out(timeout or 0)
        except Problem as problem:
            return problem
        except Exception:
            log.exception("job %s failed", record.id)
            return Problem("internal", "The server hit a fault of its own. Report it with the job's id.")

    async def _begin(self, job: Job, deadline: asyncio.Timeout) -> float | None:
        """Returns the server's own time-out, if that is the nearer."""
        job.record.started_at = time.time()
        job.record.interruptions += 1  # which stands only if the server dies
        await self.store.save(job)
        seconds, asked = self._runtime.settings.job_timeout, deadline.when()
        due = asyncio.get_running_loop().time() + seconds
        if asked is not None and asked <= due:
            return None
        deadline.reschedule(due)
        return seconds

    async def _attempt(self, job: Job, place: Place, deadline: asyncio.Timeout) -> Outcome:
        record, files = job.record, self.store.files
        job.is_running, place.progress = True, 0.0
        try:
            with ExitStack() as held:
                saved = None
                if record.layout is not None:
                    dtype, shape, value_dtype = json.loads(record.layout)
                    source = Stored(held.enter_context(await files.open(record, "input")), record.media_type)
                    saved = source, RawLayout(dtype, shape and tuple(shape), value_dtype)
                witness = partial(self._note_publishing, job)
                call = Call(
                    job.options, place.tenant, record.accept, record.root_path, place, saved, job.dataset_id, witness
                )
                pipeline = Pipeline(self._runtime, call, held)
                answer = await pipeline.compute(None)
                job.is_delivering = True
                deadline.reschedule(None)
                outcome = await pipeline.deliver(answer)
                if not isinstance(outcome.body, bytes):
                    await files.save(record, "result", outcome.body)
                return outcome
        except Problem:
            job.is_running = False
            raise

    async def _note_publishing(self, job: Job, identity: str, outcome: Outcome) -> None:
        job.record.published_file = identity
        set_outcome(job, outcome)
        await self.store.save(job)

    async def _delivered_before(self, job: Job) -> Outcome | None:
        """If the server died just after the answer was stored or published, running again would do it twice."""
        runtime, record, path = self._runtime, job.record, job.options.out_path
        with suppress(Problem):
            if job.options.store:
                return dataset_outcome(runtime.datasets.find(record.owner, job.dataset_id).describe(), record.root_path)
            if path is not None and record.published_file:
                with await opened_in_thread(partial(runtime.data_root.open, path)) as file:
                    return small_outcome(job) if await file.identity() == record.published_file else None
        return None

    @asynccontextmanager
    async def _turn(self, job: Job, place: Place) -> AsyncIterator[None]:
        runtime, owner = self._runtime, job.record.owner
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line.add(turn, owner, place.priority, time.monotonic() - (time.time() - job.record.created_at))
        self._next()
        started = None
        try:
            await turn
            started = time.monotonic()
            runtime.open_requests += 1  # so that a drain waits for it
            yield
        finally:
            if started is not None:
                runtime.open_requests -= 1
                self._line.charge(owner, time.monotonic() - started)
            if turn.done() and not turn.cancelled():
                self._turns -= 1
            self._line.remove(turn, owner)
            self._next()

    def _next(self) -> None:
        while self._line and self._turns < _AT_ONCE and not self._runtime.draining:
            if not (turn := self._line.pop()).cancelled():
                self._turns += 1
                turn.set_result(None)
