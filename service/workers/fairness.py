"""A waiting line, and a semaphore, in which no owner and no priority starves another."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, Literal, TypeVar

T = TypeVar("T")

Priority = Literal["high", "normal", "low"]

# An item counts as having come this much later, so one of higher priority passes it only for so long.
_HANDICAP_SECONDS = {"high": 0.0, "normal": 20.0, "low": 60.0}


class FairLine(Generic[T]):
    """The owner who has been served least goes next. Priority orders each owner's own items."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[float, int, T]]] = {}
        self._served: dict[str, float] = {}
        self._now_serving = 0.0
        self._arrivals = count()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, item: T, owner: str, priority: Priority, since: float | None = None) -> None:
        """`since` is when it began to wait, on the monotonic clock."""
        if owner not in self._waiting:  # time away earns nothing
            self._served[owner] = max(self._served.get(owner, 0.0), self._now_serving)
        due = (time.monotonic() if since is None else since) + _HANDICAP_SECONDS[priority]
        heappush(self._waiting.setdefault(owner, []), (due, next(self._arrivals), item))

    def pop(self, passed_over: Collection[str] = ()) -> T | None:
        if not (owners := [owner for owner in self._waiting if owner not in passed_over]):
            return None
        owner = min(owners, key=self._served.__getitem__)
        self._now_serving = max(self._now_serving, self._served[owner])
        # Moved to the back, so that owners who are level take turns.
        _, _, item = heappop(items := self._waiting.pop(owner))
        if items:
            self._waiting[owner] = items
        return item

    def pop_first(self, is_wanted: Callable[[T], bool]) -> T | None:
        """The first in line that is wanted."""
        for owner in sorted(self._waiting, key=self._served.__getitem__):
            if wanted := min((entry for entry in self._waiting[owner] if is_wanted(entry[2])), default=None):
                self.remove(wanted[2], owner)
                return wanted[2]
        return None

    def remove(self, item: T, owner: str) -> bool:
        items = self._waiting.get(owner, [])
        rest = [entry for entry in items if entry[2] is not item]
        if len(rest) == len(items):
            return False
        heapify(rest)
        self._waiting[owner] = rest
        if not rest:
            del self._waiting[owner]
        return True

    def charge(self, owner: str, seconds: float) -> None:
        self._served[owner] += seconds


class FairSemaphore:
    """Each owner has at most `most` at once. There is one more besides, so that no owner holds them all."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._line = FairLine[tuple[str, asyncio.Future[None]]]()
        self._held = Counter[str]()

    @property
    def held(self) -> int:
        return self._held.total()

    def is_full(self, owner: str) -> bool:
        return self._held[owner] >= self._most or self._held.total() > self._most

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
