"""The bounded line of jobs into the one worker."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from gpu import messages as m
from gpu.channel import SPIN_SECONDS
from service.core.errors import Problem
from service.core.tenants import Tenant
from service.memory.refcount import Held
from service.workers.fairness import FairLine, Priority
from service.workers.process import Child

# While jobs end this often, the worker holds a few in hand, so that it does not idle for a round trip
# between them. Otherwise the next is chosen as late as can be.
_SHORT_JOB_SECONDS = 0.005
_SENT_AHEAD = 4
_PASSING_AT_ONCE = 2
# One turn of a busy event loop outlasts four small jobs. Many of them delay a newcomer little, so each counts for less.
_SMALL_BYTES, _SMALL_WEIGHT = 64 << 10, 1 / 8
# The worker's share of a job's progress, which is never shown as complete before the job is.
_COMPUTED = 0.9


class QueueTicket(Held):
    """A place in the queue. It is held from before the upload, so that a full queue refuses before the data is sent."""

    def __init__(
        self, queue: "JobQueue", tenant: Tenant, priority: Priority = "normal", is_promised: bool = False
    ) -> None:
        if not is_promised:
            if queue.depth >= queue.capacity:
                raise Problem("queue_full", f"All {queue.capacity} places in the queue are taken. Try again shortly.")
            tenant.places.check(1)
        queue.depth += 1
        tenant.places.used += 1
        self.queue = queue
        self.tenant = tenant
        self.priority = priority
        self.progress = 0.0

    def _free(self) -> None:
        self.queue.depth -= 1
        self.tenant.places.used -= 1

    def advance(self, share_of_task: float) -> None:
        self.progress = max(self.progress, _COMPUTED * share_of_task)


# The bytes that a job works on and those that it takes of the device, or the most of both for passing a long job.
Load = tuple[int, int]


@dataclass(slots=True, eq=False)
class _Entry:
    ticket: QueueTicket
    job: m.WorkerJob
    files: Sequence[int]
    leases: tuple[Held, ...]
    answer: asyncio.Future[m.Finished]
    weight: float
    load: Load | None  # None if it cannot pass another
    gives_way_to: Load | None
    crashed_once: bool = False

    def may_pass(self, most: Load) -> bool:
        return self.load is not None and all(own <= bound for own, bound in zip(self.load, most, strict=True))

    def close(self, outcome: m.Finished | Problem | None) -> None:
        for lease in self.leases:
            lease.release()
        if self.answer.done() or outcome is None:
            return
        if isinstance(outcome, Problem):
            self.answer.set_exception(outcome)
        else:
            self.answer.set_result(outcome)


class JobQueue:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.depth = 0
        self._ids = count(1)
        self._waiting = FairLine[_Entry]()
        self._interrupted: deque[_Entry] = deque()  # by the death of a worker; they go first
        self._sent: deque[_Entry] = deque()  # the first one is running
        self._since = 0.0  # when it began to
        self._last_was_short = False
        self._long: _Entry | None = None  # among those sent. All that are sent after it may pass it
        self._worker: Child | None = None
        self._refusal: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self._sent)

    async def run(
        self,
        ticket: QueueTicket,
        job: m.WorkerJob,
        files: Sequence[int],
        *leases: Held,
        load: Load | None = None,
        gives_way_to: Load | None = None,
    ) -> m.Finished:
        """If the caller is cancelled, `leases` stay held until the worker has let go of the job."""
        if self._refusal:
            raise Problem("not_ready", self._refusal)
        job.id, job.files = next(self._ids), len(files)
        held = tuple(lease.retain() for lease in leases)
        is_small = not files and job.program.moved_bytes <= _SMALL_BYTES
        answer = asyncio.get_running_loop().create_future()
        entry = _Entry(ticket, job, files, held, answer, _SMALL_WEIGHT if is_small else 1, load, gives_way_to)
        self._waiting.add(entry, ticket.tenant.name, ticket.priority)
        self._dispatch()
        try:
            until = time.perf_counter() + SPIN_SECONDS
            while self.depth == 1 and not entry.answer.done() and time.perf_counter() < until:  # noqa: ASYNC110
                await asyncio.sleep(0)
            return await entry.answer
        except asyncio.CancelledError:
            entry.answer.cancel()
            if entry in self._interrupted:
                self._interrupted.remove(entry)
                entry.close(None)
            elif self._waiting.remove(entry, ticket.tenant.name):
                entry.close(None)
            elif self._worker:
                self._worker.send(m.Cancel(job.id))
            raise

    def attach(self, worker: Child) -> None:
        self._worker, self._refusal = worker, None
        self._dispatch()

    def is_running(self, id: int) -> bool:
        """Not one that is only passing."""
        return bool(self._sent) and self._sent[0].job.id == id

    def advance(self, id: int, share: float) -> None:
        if self.is_running(id):
            self._sent[0].ticket.advance(share)

    def finish(self, outcome: m.Finished) -> None:
        if self.is_running(outcome.id):
            self._charge(entry := self._sent.popleft())
        else:
            self._sent.remove(entry := next(entry for entry in self._sent if entry.job.id == outcome.id))
            self._waiting.charge(entry.ticket.tenant.name, seconds := sum(outcome.seconds.values()))
            self._since += seconds
        self._long = None if entry is self._long else self._long
        entry.ticket.advance(outcome.failure is None)
        entry.close(outcome)
        self._dispatch()

    def detach(self, failure: Problem) -> None:
        """The worker is dead. Its job gets one more try, and then `failure`; the others go on.

        A second death may be the fault of a job that was passing it. It then gets a last try, in which none does.
        """
        self._worker, long, self._long = None, self._long, None
        if self._sent:
            self._charge(running := self._sent[0])
            if not running.crashed_once:
                running.crashed_once = True
            elif running is long and len(self._sent) > 1:
                running.gives_way_to = None
            else:
                self._sent.popleft().close(failure)
        if long in self._sent:  # those that were passing it run first, each by itself
            assert long is not None
            self._sent.remove(long)
            self._sent.append(long)
        while self._sent:
            if (entry := self._sent.pop()).answer.done():
                entry.close(None)
            else:
                self._interrupted.appendleft(entry)

    def refuse(self, reason: str) -> None:
        """Fails every job, now and until a worker is attached."""
        self._refusal = reason
        while entry := self._next():
            entry.close(Problem("not_ready", reason))
        for entry in self._sent:
            if not entry.answer.done():
                entry.answer.set_exception(Problem("not_ready", reason))

    def _charge(self, entry: _Entry) -> None:
        now = time.perf_counter()
        self._waiting.charge(entry.ticket.tenant.name, now - self._since)
        self._since, self._last_was_short = now, now - self._since < _SHORT_JOB_SECONDS

    def _next(self) -> _Entry | None:
        return self._interrupted.popleft() if self._interrupted else self._waiting.pop()

    def _dispatch(self) -> None:
        if not self._sent:
            self._since = time.perf_counter()
        while self._worker and (entry := self._next_to_send()):
            entry.job.passes = self._long.job.id if self._long else 0
            if entry.gives_way_to and not self._long:
                self._long = entry
            self._sent.append(entry)
            self._worker.send(entry.job, entry.files)

    def _next_to_send(self) -> _Entry | None:
        if self._long is None or (most := self._long.gives_way_to) is None:
            return self._next() if (self._waiting or self._interrupted) and self._has_room() else None
        if sum(entry.weight for entry in self._sent if entry.job.passes == self._long.job.id) >= _PASSING_AT_ONCE:
            return None
        return self._waiting.pop_first(lambda entry: entry.may_pass(most))

    def _has_room(self) -> bool:
        if not self._sent:
            return True
        are_short = self._last_was_short and time.perf_counter() - self._since < _SHORT_JOB_SECONDS
        return are_short and sum([entry.weight for entry in self._sent]) < _SENT_AHEAD
