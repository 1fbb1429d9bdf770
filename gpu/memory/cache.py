"""Copies of datasets that stay on the card between jobs. Each can be made again from the host."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

from gpu.memory.allocator import CheckedAllocator, Need

# A copy that is used less often than this spares under 1% of the time between its uses.
_KEEP_SECONDS = 10.0

CacheKey = tuple[str, int, int]  # a dataset's id, and the start and the size of some of its bytes


@dataclass
class _Copy:
    address: int
    need: Need
    used_at: float


class DeviceCache:
    def __init__(self, allocator: CheckedAllocator) -> None:
        self._allocator = allocator
        self._copies: dict[CacheKey, _Copy] = {}
        self._users = Counter[CacheKey]()
        self.size = 0
        allocator.reclaim = self._evict_oldest

    def find(self, key: CacheKey) -> int | None:
        """Its address, which holds until something else is allocated, or throughout `using`."""
        if (copy := self._copies.get(key)) is None:
            return None
        copy.used_at = time.monotonic()
        return copy.address

    def add(self, key: CacheKey, need: Need, fill: Callable[[int], object]) -> int | None:
        """None if there is no room. It leaves other processes at least as much as it takes."""
        if (address := self._allocator.take(need, leaving=need.device_bytes)) is None:
            return None
        try:
            fill(address)
        except BaseException:
            self._allocator.give_back(address, need)
            raise
        self._copies[key] = _Copy(address, need, time.monotonic())
        self.size += need.device_bytes
        return address

    @contextmanager
    def using(self, keys: Collection[CacheKey]) -> Iterator[None]:
        self._users.update(keys)
        try:
            yield
        finally:
            self._users -= Counter(keys)

    def forget(self, dataset: str) -> None:
        for key, copy in self._copies.items():
            if key[0] == dataset:
                copy.used_at = -inf
        self.evict_stale()

    def evict_stale(self) -> None:
        while self._copies and self._evict_oldest(time.monotonic() - _KEEP_SECONDS):
            pass

    def clear(self) -> None:
        while self._evict_oldest():
            pass

    def _evict_oldest(self, before: float = inf) -> bool:
        idle = [(copy.used_at, key) for key, copy in self._copies.items() if not self._users[key]]
        if not idle or min(idle)[0] > before:
            return False
        copy = self._copies.pop(min(idle)[1])
        self.size -= copy.need.device_bytes
        self._allocator.give_back(copy.address, copy.need)
        return True
