"""A few turns at something scarce, handed out fairly."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from service.fair_line import FairLine, Priority


class Turns:
    """Each owner has at most `most` at once. There is one more besides, so that no owner holds them all."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._line = FairLine[tuple[str, asyncio.Future[None]]]()
        self._held = Counter[str]()

    @asynccontextmanager
    async def take(self, owner: str, priority: Priority, since: float | None = None) -> AsyncIterator[None]:
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line.add(entry := (owner, granted), owner, priority, since)
        self._hand_out()
        started = None
        try:
            await granted
            started = time.monotonic()
            yield
        finally:
            if started is not None:
                self._line.charge(owner, time.monotonic() - started)
            if granted.done() and not granted.cancelled():
                self._held[owner] -= 1
            else:
                self._line.remove(entry, owner)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._held.total() <= self._most:
            if not (entry := self._line.pop([owner for owner, held in self._held.items() if held >= self._most])):
                return
            owner, granted = entry
            if not granted.cancelled():
                self._held[owner] += 1
                granted.set_result(None)
