"""The pool of helper processes that decode and encode, inside the host budget."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpu.memory.units import MIB
from service.arena import Arena, Lease
from service.errors import Problem, out_of_memory
from service.formats import helper
from service.holding import Held, hold_until
from service.process import Child

HELPER_MODULE = "service.formats.helper"

# Python keeps some of what it frees, so a helper that has used this much is not kept.
_RETIRE_AFTER_BYTES = 128 * MIB


class Helper:
    _child: Child

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._reply: asyncio.Future[helper.Reply] | None = None
        self.working: Lease | None = None
        self.holds_data = False  # decoded, and not yet written to the arena

    async def start(self) -> None:
        self._child = await Child.spawn(HELPER_MODULE, self._arena.fd, helper.Reply, self._receive)
        self._child.send(helper.Attach(self._arena.fd))

    @property
    def alive(self) -> bool:
        return not self._child.ending

    async def allow(self, size: int) -> int:
        """Takes the helper's working memory from the budget, until it is handed back."""
        self.working = await self._arena.charge(size)
        return size

    async def ask(self, request: helper.Request, *leases: Held) -> helper.Done:
        reply = self._reply = asyncio.get_running_loop().create_future()
        self._child.send(request)
        try:
            await asyncio.wait([reply, self._child.exited], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.stop(*leases)
            raise
        if not reply.done():
            if self._child.killed_for_memory:
                raise out_of_memory("host", None, None, retryable=True)
            cause = self._child.exited.result()
            raise Problem("internal", f"The process that converts formats died: {cause}. Try again, or use .npy.")
        outcome: helper.Reply = reply.result()
        self.holds_data = isinstance(outcome, helper.Done) and outcome.schema is not None
        if isinstance(outcome, helper.Refused):
            raise Problem(outcome.code, outcome.detail, **outcome.fields)
        return outcome

    def stop(self, *leases: Held) -> asyncio.Future[str]:
        self._child.kill()
        hold_until(self._child.exited, *leases)
        return self._child.exited

    def _receive(self, reply: helper.Reply) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(reply)


class HelperPool:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._idle: list[Helper] = []
        self._turns = asyncio.Semaphore(min(4, len(os.sched_getaffinity(0))))

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Helper]:
        async with self._turns:
            self._idle = [idle for idle in self._idle if idle.alive]
            if self._idle:
                borrowed = self._idle.pop()
            else:
                borrowed = Helper(self._arena)
                await borrowed.start()
            try:
                yield borrowed
            finally:
                await self._hand_back(borrowed)

    async def _hand_back(self, borrowed: Helper) -> None:
        working, borrowed.working = borrowed.working, None
        if working is None:
            self._idle.append(borrowed)
        elif borrowed.alive and not borrowed.holds_data and working.size <= _RETIRE_AFTER_BYTES:
            working.release()
            self._idle.append(borrowed)
        else:
            # It may still hold what it decoded, and the budget is not free until that is gone.
            with working:
                exited = borrowed.stop(working)
            await asyncio.wait([exited])

    async def close(self) -> None:
        if self._idle:
            await asyncio.wait([idle.stop() for idle in self._idle])
