"""The bounded line of jobs into the one worker."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from gpu import messages as m
from gpu.channel import SPIN_SECONDS
from service.errors import Problem
from service.holding import Held
from service.process import Child

# The worker holds a few jobs in hand, so that it does not idle for a round trip between them.
_SENT_AHEAD = 4


@dataclass(slots=True)
class _Ticket:
    job: m.Job
    files: Sequence[int]
    leases: tuple[Held, ...]
    answer: asyncio.Future[m.Finished]
    crashed_once: bool = False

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
        self._waiting: OrderedDict[int, _Ticket] = OrderedDict()
        self._sent: deque[_Ticket] = deque()  # the first one is running
        self._worker: Child | None = None
        self._refusal: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self._sent)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Held from before the upload, so that a full queue refuses before the data is sent."""
        if self.depth >= self.capacity:
            raise Problem("queue_full", f"All {self.capacity} places in the queue are taken. Try again shortly.")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    async def run(self, job: m.Job, files: Sequence[int], *leases: Held) -> m.Finished:
        """If the caller is cancelled, `leases` stay held until the worker has let go of the job."""
        if self._refusal:
            raise Problem("not_ready", self._refusal)
        job.id, job.files = next(self._ids), len(files)
        held = tuple(lease.retain() for lease in leases)
        ticket = self._waiting[job.id] = _Ticket(job, files, held, asyncio.get_running_loop().create_future())
        self._dispatch()
        try:
            until = time.perf_counter() + SPIN_SECONDS
            while self.depth == 1 and not ticket.answer.done() and time.perf_counter() < until:  # noqa: ASYNC110
                await asyncio.sleep(0)
            return await ticket.answer
        except asyncio.CancelledError:
            ticket.answer.cancel()
            if self._waiting.pop(job.id, None):
                ticket.close(None)
            elif self._worker:
                self._worker.send(m.Cancel(job.id))
            raise

    def attach(self, worker: Child) -> None:
        self._worker, self._refusal = worker, None
        self._dispatch()

    def finish(self, outcome: m.Finished) -> None:
        self._sent.popleft().close(outcome)
        self._dispatch()

    def detach(self, failure: Problem) -> None:
        """The worker is dead. Its job gets one more try, and then `failure`; the others go on."""
        self._worker = None
        if self._sent and self._sent[0].crashed_once:
            self._sent.popleft().close(failure)
        elif self._sent:
            self._sent[0].crashed_once = True
        while self._sent:
            ticket = self._sent.pop()
            if ticket.answer.done():
                ticket.close(None)
            else:
                self._waiting[ticket.job.id] = ticket
                self._waiting.move_to_end(ticket.job.id, last=False)

    def refuse(self, reason: str) -> None:
        """Fails every job, now and until a worker is attached."""
        self._refusal = reason
        while self._waiting:
            self._waiting.popitem()[1].close(Problem("not_ready", reason))
        for ticket in self._sent:
            if not ticket.answer.done():
                ticket.answer.set_exception(Problem("not_ready", reason))

    def _dispatch(self) -> None:
        while self._worker and self._waiting and len(self._sent) < _SENT_AHEAD:
            _, ticket = self._waiting.popitem(last=False)
            self._sent.append(ticket)
            self._worker.send(ticket.job, ticket.files)
