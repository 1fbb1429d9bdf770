"""Decides which request may take host memory now, and keeps the others waiting in a fair order.

An array's job takes all its memory at once. A table's takes more as it goes, so it is first promised what it is likely
to need. No request waits while it has a helper or the worker, so whoever is not waiting will end. A job keeps its
input while it waits for more, so no further such jobs are let in meanwhile. If all that hold memory are waiting even
so, the latest of them is refused.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

# A request within this share of the budget is small. Those may have twice that share of what is only promised.
_SMALL_SHARE = 16
_TINY_SHARE = 256


class Claim:
    """What one request holds of the budget, and is promised."""

    used = promised = 0
    assured = 0  # the part of the promise that nobody else may take
    number = 0  # in the order of admission, while it holds or is promised any
    waited_seconds = 0.0
    may_wait = True
    lacked = 0  # all that it would have held, when it was refused because it might not wait

    def __init__(self, admission: "Admission", owner: str) -> None:
        self.admission = admission
        self.owner = owner

    @property
    def share(self) -> int:
        return max(self.used, self.promised)


current_claim: ContextVar[Claim | None] = ContextVar("current_claim", default=None)


@contextmanager
def without_waiting() -> Iterator[None]:
    """A shortage is a 507 at once, and sets the claim's `lacked` if waiting would have helped."""
    if (claim := current_claim.get()) is None:
        yield
        return
    before, claim.may_wait, claim.lacked = claim.may_wait, False, 0
    try:
        yield
    finally:
        claim.may_wait = before


@dataclass(eq=False)
class _Waiter:
    claim: Claim
    least: int  # both count what it holds
    wish: int
    is_admitted: asyncio.Future[bool]


class Admission:
    def __init__(self, wait_seconds: float) -> None:
        self.limit = 0
        self.used_bytes = 0
        self._wait_seconds = wait_seconds
        self._claimed_bytes = 0  # the rest of what is used does not go when requests end
        self._claims: set[Claim] = set()
        self._promised: set[Claim] = set()
        self._numbers = count(1)
        self._waiters: list[_Waiter] = []
        self._first: _Waiter | None = None  # it stays the first until it goes, so that it cannot starve
        self._first_since = 0  # claims with later numbers have passed it
        self._last_turn: dict[str, int] = {}
        self._will_look = False

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def reachable_bytes(self) -> int:
        """What a request could have if all the others ended."""
        return self.limit - self.used_bytes + self._claimed_bytes

    def count(self, claim: Claim | None, size: int) -> None:
        """`size` is negative for what is given back."""
        self.used_bytes += size
        if claim:
            claim.used += size
            self._claimed_bytes += size
            if not (claim.used and claim.number):
                self._enrol(claim)
        if self._waiters and (size < 0 or not claim):
            self._look_soon()

    def promise(self, claim: Claim, size: int, assured: int = 0) -> None:
        claim.promised, claim.assured = size, assured
        (self._promised.add if size else self._promised.discard)(claim)
        self._enrol(claim)
        if self._waiters:
            self._look_soon()

    def has_room(self, claim: Claim, total: int) -> bool:
        """Whether it may come to hold this much without waiting."""
        if not (self._promised or self._waiters):
            return self.used_bytes - claim.used + total <= self.limit
        if total <= claim.assured:
            return True
        is_new = not claim.number and self._waiters
        return self._fits(claim, total) and (not is_new or (self._first is not None and self._may_pass(total)))

    def could_wait(self, claim: Claim, total: int) -> bool:
        return claim.waited_seconds < self._wait_seconds and total <= self.reachable_bytes

    async def expect(self, claim: Claim, least: int, wish: int) -> bool:
        """Waits until it is promised its wish, or all that it can ever be. False if not even `least` is to be had."""
        if not self.could_wait(claim, least):
            return False
        wish = min(max(wish, least), self.reachable_bytes)
        if self.has_room(claim, wish) and not self._would_crowd(claim, least, wish):
            self.promise(claim, wish, least)
            return True
        waiter, since = _Waiter(claim, least, wish, asyncio.get_running_loop().create_future()), time.monotonic()
        self._waiters.append(waiter)
        self.promise(claim, 0)
        try:
            with suppress(TimeoutError):
                return await asyncio.wait_for(waiter.is_admitted, self._wait_seconds - claim.waited_seconds)
            claim.waited_seconds = self._wait_seconds
            return False
        except asyncio.CancelledError:
            self.promise(claim, 0)  # it may have been admitted in the same turn of the loop
            raise
        finally:
            claim.waited_seconds += time.monotonic() - since
            self._remove(waiter)

    def _enrol(self, claim: Claim) -> None:
        if not (claim.used or claim.promised):
            self._claims.discard(claim)
            claim.number = 0
        elif not claim.number:
            self._claims.add(claim)
            claim.number = next(self._numbers)

    def _fits(self, claim: Claim, total: int) -> bool:
        """A request may take what was only promised to later ones."""
        free = unpromised = self.limit - self.used_bytes + claim.used
        for other in self._promised - {claim}:
            free -= (assured := max(0, other.assured - other.used))
            unpromised -= other.share - other.used if not claim.number or other.number < claim.number else assured
        if total <= (small := self.limit // _SMALL_SHARE):
            unpromised += 2 * small
        return total <= min(free, unpromised)

    def _would_crowd(self, claim: Claim, least: int, wish: int) -> bool:
        """Whether it is new and may come to wait with its input, as others do. Enough inputs fill any budget."""
        may_get_stuck = not claim.number and wish > max(least, self.limit // _TINY_SHARE)
        return may_get_stuck and any(waiter.claim.number for waiter in self._waiters)

    def _may_pass(self, size: int) -> bool:
        """Only if that cannot keep the first waiting, or if it is small and earlier requests keep the first waiting."""
        first = self._first
        assert first is not None
        others = [claim for claim in self._claims if claim is not first.claim]
        passed = sum(claim.share for claim in others if claim.number > self._first_since)
        spare = self.reachable_bytes - first.wish
        is_blocked_anyway = sum(claim.share for claim in others) - passed > spare
        return passed + size <= spare or (is_blocked_anyway and size <= self.limit // _SMALL_SHARE)

    def _look_soon(self) -> None:
        if not self._will_look:
            self._will_look = True
            asyncio.get_running_loop().call_soon(self._look)

    def _look(self) -> None:
        self._will_look = False
        for waiter in list(self._waiters):
            waiter.wish = min(waiter.wish, self.reachable_bytes)
            if waiter.least > waiter.wish or waiter.is_admitted.done():
                self._end(waiter, False)
        while due := next(filter(self._is_due, sorted(self._waiters, key=self._place)), None):
            self._end(due, True)
        holders = sorted((waiter for waiter in self._waiters if waiter.claim.number), key=self._place)
        if holders and len(holders) == len(self._claims):
            free = self.limit - self.used_bytes
            if modest := next((waiter for waiter in holders if waiter.least <= free + waiter.claim.used), None):
                modest.wish = free + modest.claim.used
                self._end(modest, True)
            else:
                self._end(max(holders, key=lambda waiter: waiter.claim.number), False)

    def _place(self, waiter: _Waiter) -> tuple[bool, bool, int]:
        """The first; those that hold memory, and will free it; then the owners in turn, each in order of arrival."""
        claim = waiter.claim
        return waiter is not self._first, not claim.number, claim.number or self._last_turn.get(claim.owner, 0)

    def _is_due(self, waiter: _Waiter) -> bool:
        """Called in the order of their places."""
        fits = self._fits(waiter.claim, waiter.wish) and not self._would_crowd(waiter.claim, waiter.least, waiter.wish)
        if self._first is None and not fits:
            self._first, self._first_since = waiter, next(self._numbers)
        return fits and (self._first in (None, waiter) or bool(waiter.claim.number) or self._may_pass(waiter.wish))

    def _end(self, waiter: _Waiter, is_admitted: bool) -> None:
        self._remove(waiter)
        if waiter.is_admitted.done():
            return
        waiter.is_admitted.set_result(is_admitted)
        if is_admitted:
            self._last_turn[waiter.claim.owner] = next(self._numbers)
            self.promise(waiter.claim, waiter.wish, waiter.least)

    def _remove(self, waiter: _Waiter) -> None:
        if waiter in self._waiters:
            self._waiters.remove(waiter)
            self._first = None if self._first is waiter else self._first
            self._look_soon()
