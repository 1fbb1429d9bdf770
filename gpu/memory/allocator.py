"""The one door to a back end's memory: the budget, then what is really free, then the call."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from gpu.errors import OutOfMemory, Resource
from gpu.memory.units import HEADROOM, MIB

# Others on the card get a large block back this soon after the last job that needed it.
_KEEP_SECONDS = 1.0
_SMALL_BLOCK = 4 * MIB


class Need(NamedTuple):
    block_bytes: int  # the one allocation that holds all the job's buffers and scratch
    device_bytes: int  # what it costs the device


class MemorySource(Protocol):
    resource: Resource  # what has run out when `free_bytes` is too few
    keep_bytes: int  # the largest block worth keeping for the next job

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """Returns an address, or raises MemoryError."""

    def release(self, address: int) -> None: ...


class CheckedAllocator:
    """Lends one block at a time, since a job takes all it needs at once. Room beside that can be taken too."""

    def __init__(self, source: MemorySource, limit: int) -> None:
        self._source = source
        self._address = 0
        self._needed_at = 0.0
        self._overhead = 0  # of the latest loan
        self._taken_bytes = 0
        self.reclaim: Callable[[], bool] = bool  # gives back something that was taken, unless nothing can be
        self.limit = limit
        self.kept_bytes = 0
        self.used_bytes = 0
        self.peak_bytes = 0

    @contextmanager
    def lend(self, need: Need) -> Iterator[int]:
        if need.device_bytes > self.limit:
            raise OutOfMemory("device", need.device_bytes, self.limit)
        while need.device_bytes + self._taken_bytes > self.limit and self.reclaim():
            pass
        overhead = need.device_bytes - need.block_bytes
        if not need.block_bytes <= self.kept_bytes <= self.limit - overhead - self._taken_bytes:
            self.trim()
            self._allocate(need)
        self.used_bytes, self._overhead = need.device_bytes, overhead
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        try:
            yield self._address
        finally:
            self.used_bytes = 0
            if 2 * need.block_bytes > self.kept_bytes:
                self._needed_at = time.monotonic()
            if self.kept_bytes > self._source.keep_bytes:
                self.trim()

    def take(self, need: Need, leaving: int = 0) -> int | None:
        """Beside the block that is lent. None if that would not leave so many bytes free."""
        room = self.limit - self.kept_bytes - self._overhead - need.device_bytes
        while self._taken_bytes > room or need.device_bytes + leaving > self._source.free_bytes() - HEADROOM:
            if room < 0 or not self.reclaim():
                return None
        try:
            address = self._source.allocate(need.block_bytes)
        except MemoryError:
            return None
        self._taken_bytes += need.device_bytes
        return address

    def give_back(self, address: int, need: Need) -> None:
        self._taken_bytes -= need.device_bytes
        self._source.release(address)

    def trim_if_stale(self) -> None:
        if self.kept_bytes > _SMALL_BLOCK and time.monotonic() - self._needed_at >= _KEEP_SECONDS:
            self.trim()

    def trim(self) -> None:
        """Gives the kept block back."""
        if self.kept_bytes:
            self.kept_bytes = 0
            self._source.release(self._address)

    def available_bytes(self) -> int:
        return max(0, min(self.limit, self._source.free_bytes() - HEADROOM))

    def _allocate(self, need: Need) -> None:
        while need.device_bytes > (available := self.available_bytes()):
            if not self.reclaim():
                raise OutOfMemory(self._source.resource, need.device_bytes, available)
        try:
            self._address = self._source.allocate(need.block_bytes)
        except MemoryError:
            # Free memory is only advice: another process may have taken it since.
            available = self.available_bytes()
            known = available if available < need.device_bytes else None
            raise OutOfMemory(self._source.resource, need.device_bytes, known) from None
        self.kept_bytes = need.block_bytes
