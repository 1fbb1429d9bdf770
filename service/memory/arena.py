"""Host memory for data, shared with the child processes and counted against one budget.

The arena is one sparse memfd, so a job is just offsets, and /dev/shm's size does not matter.
Pages are reserved before use, since touching one that cannot be had is SIGBUS. Freed pages stay
warm for the next job, because faulting and pinning them costs far more than sorting them.
"""

import asyncio
import errno
import logging
import mmap
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, Self, TypeVar

import numpy as np

from gpu.memory.host import HostMemory
from gpu.memory.units import HEADROOM, MIB, round_up
from service.core.errors import Problem, out_of_memory
from service.core.tenants import current_tenant
from service.memory.admission import Admission, Claim, current_claim
from service.memory.pages import HUGE_PAGE, reserve_pages
from service.memory.refcount import Held, in_thread, to_its_end
from service.memory.spans import Span, Spans

log = logging.getLogger("sortyard")

T = TypeVar("T")

# Address space is free, and plenty of it keeps fragmentation from refusing what the budget allows.
_SPACE_PER_BYTE = 4
_WARM_SECONDS = 60.0
_LOOK_SECONDS, _SMALL_CHARGE_BYTES, _PLENTY_BYTES = 1.0, 16 * MIB, 1024 * MIB
# Freed leases up to this size wait on a shelf for the next of their size, which spares small jobs the search.
_SHELVED_BYTES = 16 * mmap.PAGESIZE
# These take microseconds, where a thread waits milliseconds for a busy event loop to let go of the GIL.
_BACKED_AT_ONCE_BYTES = 2 * _SHELVED_BYTES
# So many fresh pages are worth pinning while their data is still on its way.
_PINNED_AHEAD_BYTES = 32 * MIB


def pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _can_return_pages(unused: mmap.mmap) -> bool:
    """gVisor cannot, by this call or by punching a hole. Freed pages then stay warm for good."""
    try:
        unused.madvise(mmap.MADV_REMOVE, 0, mmap.PAGESIZE)
    except OSError as error:
        log.warning("freed memory is kept for later jobs, as this system cannot take it back (MADV_REMOVE: %s)", error)
        return False
    return True


class Lease(Held):
    """A share of the budget."""

    def __init__(self, arena: "Arena", size: int, offset: int = 0, mapped: bool = False) -> None:
        self._arena = arena
        self.size = size
        self.offset = offset
        self.mapped = mapped  # else it stands for memory that a helper allocates by itself
        self.tenant = current_tenant.get()
        self.claim = current_claim.get()

    @property
    def view(self) -> memoryview:
        return self._arena.view[self.offset : self.offset + self.size]

    def _free(self) -> None:
        self._arena.shrink(self, 0)


class _Nothing(Lease):
    """One serves every job, since nobody counts its holders. It must not be grown."""

    def retain(self) -> Self:
        return self

    def release(self) -> None:
        pass


class Pins(Protocol):
    """The worker's hold on the arena's pages."""

    def pin(self, spans: list[Span]) -> None: ...

    async def unpin(self, spans: list[Span]) -> None: ...


class Arena:
    def __init__(self, host: HostMemory, pins: Pins, fd: int | None = None, wait_seconds: float = 0) -> None:
        """`fd` is a memfd with no data, for a server whose children were started first."""
        self._host = host
        self._pins = pins
        space = round_up(host.total_bytes() * _SPACE_PER_BYTE, HUGE_PAGE)
        self.fd = os.memfd_create("sortyard-arena") if fd is None else fd
        os.ftruncate(self.fd, space)
        self._map = mmap.mmap(self.fd, space)
        self.view = memoryview(self._map)
        self._returns_pages = _can_return_pages(self._map)
        self._free = Spans((0, space))
        self._warm = Spans()  # free, with its pages still there
        self._shelves: defaultdict[int, list[int]] = defaultdict(list)  # warm too, but in neither set
        self._cold = Spans()  # leased, with no pages yet
        # One change of size at a time, so that each sees the free memory that the last one left.
        self._resizing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "arena")
        self._spare_bytes = 0  # warm bytes that nobody has needed since `_spare_since`
        self._spare_since = time.monotonic()
        self._seen_free, self._looked_at = 0, 0.0  # what the host had left, when it was last asked
        self.nothing: Lease = _Nothing(self, 0)
        self.admission = Admission(wait_seconds)
        self.peak_bytes = 0

    @property
    def limit(self) -> int:
        return self.admission.limit

    @property
    def used_bytes(self) -> int:
        return self.admission.used_bytes

    async def expect(self, size: int, more: int) -> None:
        """Waits until the request can have `size` bytes and is likely to get `more` after those."""
        if (claim := current_claim.get()) and claim.may_wait:
            self._check_quota(claim, pages(size))
            await self.admission.expect(claim, least := claim.used + pages(size), least + more)

    def expect_no_more(self) -> None:
        if (claim := current_claim.get()) and claim.promised:
            self.admission.promise(claim, 0)

    def outlive_request(self, lease: Lease) -> None:
        """Nobody waits for such memory."""
        self.admission.count(lease.claim, -pages(lease.size))
        self.admission.count(None, pages(lease.size))
        lease.claim = None

    async def lease(self, *sizes: int) -> list[Lease]:
        """All of them or none, at once: half-admitted jobs that wait for the rest could deadlock."""
        await self._admit(sum(map(pages, sizes)))
        leases: list[Lease] = []
        try:
            for size in sizes:
                leases.append(self._place(size))
            if self._cold.size and (cold := self._cold_parts(leases)):
                await to_its_end(self._back(cold), *leases)
        except BaseException:
            for lease in leases:
                lease.release()
            raise
        return leases

    def check_fits(self, *sizes: int) -> None:
        """What one request holds at once is not worth retrying for."""
        if (required := sum(map(pages, sizes))) > self.limit:
            raise out_of_memory("host", required, self.limit, retryable=False)

    async def charge(self, size: int) -> Lease:
        """Counts memory that a helper is about to allocate outside the arena."""
        await self._admit(pages(size))
        lease = Lease(self, size)
        self._count(pages(size))
        if not self._resizing.locked() and self._has_room_for(size):
            self._seen_free -= size
            return lease
        try:
            await to_its_end(self._make_room(size), lease)
        except BaseException:
            lease.release()
            raise
        return lease

    async def grow(self, lease: Lease, size: int) -> None:
        """Extends a lease that has one holder, moving its bytes if a neighbour is in the way."""
        end, more = lease.offset + pages(lease.size), pages(size) - pages(lease.size)
        await self._admit(more, held=pages(lease.size))
        if lease.size and not self._free.gaps(end, end + more):
            self._claim(end, end + more)
            lease.size = size
            if cold := self._cold_parts([lease]):
                await to_its_end(self._back(cold), lease)
            return
        [moved] = await self.lease(size)
        with moved:
            target, source = np.asarray(moved.view[: lease.size]), np.asarray(lease.view)
            await in_thread(lambda: np.copyto(target, source), lease, moved)
            lease.offset, moved.offset = moved.offset, lease.offset
            lease.size, moved.size = moved.size, lease.size
            lease.mapped, moved.mapped = moved.mapped, lease.mapped

    def shrink(self, lease: Lease, size: int) -> None:
        start, stop = lease.offset + pages(size), lease.offset + pages(lease.size)
        lease.size = size
        self.admission.count(lease.claim, start - stop)
        if lease.tenant:
            lease.tenant.memory.used -= stop - start
        if not lease.mapped or start == stop:
            return
        if not size and stop - start <= _SHELVED_BYTES and not (self._cold.size and self._cold.within(start, stop)):
            self._shelves[stop - start].append(start)
        else:
            self._free.add(start, stop)
            for span in self._cold.gaps(start, stop):
                self._warm.add(*span)
            if self._cold.size:
                self._cold.remove(start, stop)

    def count_as_warm(self, size: int) -> None:
        """For pages that were reserved from the arena's start before it was made. Call it before the first lease."""
        if size:
            self._warm.add(mmap.PAGESIZE, size)  # the first may have been returned, as a trial

    async def release_spare(self) -> None:
        """Call now and then: returns the warm pages that have long gone unused."""
        self._clear_shelves()
        if time.monotonic() - self._spare_since >= _WARM_SECONDS:
            async with self._resizing:
                await self._evict(self._spare_bytes)
            self._spare_bytes, self._spare_since = self._warm.size, time.monotonic()

    def close(self) -> None:
        self._thread.shutdown()
        if self._returns_pages:
            self._map.madvise(mmap.MADV_REMOVE)
        os.close(self.fd)

    async def _admit(self, size: int, held: int = 0) -> None:
        self._check_quota(claim := current_claim.get(), size)
        if claim and not self.admission.has_room(claim, claim.used + size):
            await self._wait_for(claim, size, held)
            self._check_quota(claim, size)
        if self.used_bytes + size > self.limit:
            raise self._refusal(size, held)

    async def _wait_for(self, claim: Claim, size: int, held: int) -> None:
        admission, promised, total = self.admission, claim.promised, claim.used + size
        if not claim.may_wait and admission.could_wait(claim, total):
            claim.lacked = total
            raise self._refusal(size, held)
        await admission.expect(claim, total, promised)
        admission.promise(claim, promised)

    def _check_quota(self, claim: Claim | None, size: int) -> None:
        """A size that the whole budget lacks is refused for that."""
        if (tenant := current_tenant.get()) and size <= self.limit:
            tenant.memory.check(size, claim.used if claim else 0)

    def _refusal(self, size: int, held: int) -> Problem:
        if size + held > self.limit:
            return out_of_memory("host", size + held, self.limit, retryable=False)
        return out_of_memory("host", size + held, self.limit - self.used_bytes + held, retryable=True)

    def _count(self, size: int) -> None:
        self.admission.count(current_claim.get(), size)
        if tenant := current_tenant.get():
            tenant.memory.used += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def _place(self, size: int) -> Lease:
        if not size:
            return Lease(self, 0)
        if shelf := self._shelves.get(pages(size)):
            self._count(pages(size))
            return Lease(self, size, shelf.pop(), mapped=True)
        if size > _SHELVED_BYTES:
            self._clear_shelves()
        offset = self._free.first_fit(pages(size))
        if offset is None:
            raise out_of_memory("host", size, None, retryable=True)
        self._claim(offset, offset + pages(size))
        return Lease(self, size, offset, mapped=True)

    def _clear_shelves(self) -> None:
        while self._shelves:
            size, starts = self._shelves.popitem()
            for start in starts:
                self._free.add(start, start + size)
                self._warm.add(start, start + size)

    def _claim(self, start: int, stop: int) -> None:
        for span in self._warm.gaps(start, stop):
            self._cold.add(*span)
        self._free.remove(start, stop)
        self._warm.remove(start, stop)
        self._spare_bytes = min(self._spare_bytes, self._warm.size)
        self._count(stop - start)

    def _cold_parts(self, leases: list[Lease]) -> list[Span]:
        return [span for lease in leases for span in self._cold.within(lease.offset, lease.offset + pages(lease.size))]

    async def _back(self, cold: list[Span]) -> None:
        size = sum(stop - start for start, stop in cold)
        async with self._resizing:
            if is_quick := size <= _BACKED_AT_ONCE_BYTES and self._has_room_for(size):
                self._seen_free -= size
            else:
                await self._free_up(size)
            for start, stop in cold:
                if is_quick:
                    self._reserve_pages(start, stop)
                else:
                    await self._in_own_thread(self._reserve_pages, start, stop)
                self._cold.remove(start, stop)
                if stop - start >= _PINNED_AHEAD_BYTES:
                    self._pins.pin([(start, stop)])

    def _has_room_for(self, size: int) -> bool:
        """Whether a recent look showed far more free memory than this. Looking again takes a tenth of a small job."""
        self._clear_shelves()
        if time.monotonic() - self._looked_at > _LOOK_SECONDS or self.used_bytes + self._warm.size > self.limit:
            return False
        return size <= _SMALL_CHARGE_BYTES and self._seen_free >= _PLENTY_BYTES

    async def _make_room(self, size: int) -> None:
        async with self._resizing:
            await self._free_up(size)

    async def _free_up(self, size: int) -> None:
        self._clear_shelves()
        await self._evict(self.used_bytes + self._warm.size - self.limit)
        self._seen_free = await self._in_own_thread(self._host.free_bytes) - size
        self._looked_at, shortfall = time.monotonic(), HEADROOM - self._seen_free
        if shortfall > 0:
            await self._evict(pages(shortfall + MIB))
            available = max(0, await self._in_own_thread(self._host.free_bytes) - HEADROOM)
            if size > available:
                raise out_of_memory("host", size, available, retryable=True)

    async def _evict(self, size: int) -> None:
        spans = self._warm.highest(size)
        if not spans or not self._returns_pages:
            return
        for span in spans:
            self._warm.remove(*span)
            self._free.remove(*span)
        # A pin that outlived its pages would have the card copy to memory that nobody else sees.
        await self._pins.unpin(spans)
        for start, stop in spans:
            await self._in_own_thread(self._return_pages, start, stop)
            self._free.add(start, stop)

    def _in_own_thread(self, work: Callable[..., T], *args: int) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    def _reserve_pages(self, start: int, stop: int) -> None:
        try:
            reserve_pages(self.fd, self._map, start, stop)
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENOSPC):
                raise
            raise out_of_memory("host", stop - start, None, retryable=True) from None

    def _return_pages(self, start: int, stop: int) -> None:
        # `madvise` keeps the GIL, so it gets a little at a time.
        for offset in range(start, stop, 4 * MIB):
            self._map.madvise(mmap.MADV_REMOVE, offset, min(4 * MIB, stop - offset))
            time.sleep(0)
