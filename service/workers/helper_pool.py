"""The pool of helper processes that decode and encode, inside the host budget."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from gpu.channel import SPIN_SECONDS
from gpu.cores import usable_cores
from gpu.memory.units import MIB
from service.core.errors import Problem, out_of_memory
from service.core.tenants import current_tenant
from service.memory.admission import current_claim, without_waiting
from service.memory.arena import Arena
from service.memory.content import Content, InMemory
from service.memory.refcount import Held, hold_until
from service.workers import helper_protocol as m
from service.workers.fairness import FairSemaphore, Priority
from service.workers.launch import HELPER_ENVIRONMENT, HELPER_MODULE
from service.workers.process import Child

log = logging.getLogger("sortyard")
T = TypeVar("T")

# Libraries keep some of what they free, so a helper that has grown this much is not kept.
_RETIRE_AFTER_BYTES = 128 * MIB
_MOST_SHORTAGES = 16
# Work on so little has helpers of its own to go to, when the others are busy.
_SMALL_INPUT_BYTES = MIB
_BRIEF_INPUT_BYTES, _SPINS = 4 * MIB, 4


class HelperDied(Problem):
    """Neither of its input nor for lack of memory."""


async def with_retries(attempt: Callable[[], Awaitable[T]]) -> T:
    """Each `attempt` borrows its own helper. One that lacks memory waits without it, and starts again."""
    claim, has_died, shortages = current_claim.get(), False, 0
    while True:
        try:
            return await attempt()
        except HelperDied:
            if has_died:
                raise
            has_died = True
            log.warning("a helper died; its work gets one more try")
        except Problem as problem:
            shortages += 1
            if not (claim and claim.lacked and problem.fields.get("retryable") and shortages <= _MOST_SHORTAGES):
                raise
            lacked, claim.lacked = claim.lacked, 0
            if not await claim.admission.expect(claim, lacked, 2 * lacked):
                raise


def place_of(data: Content) -> tuple[m.Place, list[int]]:
    """With the descriptors to send."""
    if isinstance(data, InMemory):
        return m.Place(data.offset, data.size), []
    return m.Place(None, data.size), [data.descriptor]


class Helper:
    _child: Child

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.held: list[Held] = []  # what it may touch, and its own memory
        self.is_idle = self.is_reusable = True
        self.spin_seconds = 0.0

    async def start(self) -> None:
        fd = self._arena.fd
        self._child = await Child.spawn(HELPER_MODULE, fd, m.FromHelper, self._receive, **HELPER_ENVIRONMENT)
        self._child.send(m.Attach(fd))

    @property
    def alive(self) -> bool:
        return not self._child.ending

    async def allow(self, size: int) -> int:
        """Takes the helper's working memory from the budget, until it is handed back."""
        self.held.append(await self._arena.charge(size))
        return size

    async def ask(self, request: m.ToHelper, *leases: Held) -> m.Done:
        self.held += [lease.retain() for lease in leases]
        done = await self.exchange(request)
        assert isinstance(done, m.Done)
        return done

    async def exchange(self, message: m.ToHelper, files: Sequence[int] = ()) -> m.FromHelper:
        self.is_idle = self.is_reusable = False
        reply: m.FromHelper | None = await self._child.ask(message, files, self.spin_seconds)
        if reply is None:
            raise self._death()
        if isinstance(reply, m.Refused):
            raise reply.problem()
        return reply

    def stop(self) -> asyncio.Future[str]:
        self._child.kill()
        hold_until(self._child.exited, *self.held)
        return self._child.exited

    def _death(self) -> Problem:
        cause = self._child.exited.result()
        if self._child.killed_for_memory:
            return out_of_memory("host", None, None, retryable=True)
        if self._child.crashed:
            return Problem("malformed_input", f"The data crashed its decoder: {cause}. Check that the file is sound.")
        return HelperDied("internal", f"The process that converts formats died: {cause}. Try again, or use .npy.")

    def _receive(self, reply: m.FromHelper) -> m.FromHelper:
        if isinstance(reply, m.Idle):
            self.is_idle, self.is_reusable, reply = True, reply.grown_bytes <= _RETIRE_AFTER_BYTES, reply.outcome
        return reply


class HelperPool:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._idle: list[Helper] = []
        self._turns = FairSemaphore(min(4, usable_cores()))
        self._small_turns = FairSemaphore(2)

    @asynccontextmanager
    async def borrow(self, input_bytes: int, *leases: Held, priority: Priority = "normal") -> AsyncIterator[Helper]:
        """The `leases` stay held for as long as the helper could touch them."""
        owner = tenant.name if (tenant := current_tenant.get()) else ""
        turns = self._small_turns if input_bytes <= _SMALL_INPUT_BYTES and self._turns.is_full(owner) else self._turns
        async with turns.take(owner, priority):
            self._idle = [idle for idle in self._idle if idle.alive]
            if self._idle:
                borrowed = self._idle.pop()
            else:
                borrowed = Helper(self._arena)
                await borrowed.start()
            # A small table's few exchanges each take less time than waking up does, so a lone one is stayed awake for.
            is_brief = input_bytes <= _BRIEF_INPUT_BYTES and self._turns.held == 1
            borrowed.spin_seconds = _SPINS * SPIN_SECONDS * is_brief
            borrowed.held = [lease.retain() for lease in leases]
            try:
                with without_waiting():
                    yield borrowed
            finally:
                await self._hand_back(borrowed)

    async def _hand_back(self, borrowed: Helper) -> None:
        # One that is busy, or holds what it decoded, must be gone before the budget is free.
        exited = None if borrowed.alive and borrowed.is_reusable else borrowed.stop()
        while borrowed.held:
            borrowed.held.pop().release()
        if exited:
            await asyncio.wait([exited])
        else:
            self._idle.append(borrowed)

    async def close(self) -> None:
        if self._idle:
            await asyncio.wait([idle.stop() for idle in self._idle])
