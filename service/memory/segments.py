"""The memory that callers on this host share with the server. `gpu/segments.py` has its layout.

The API process never maps a segment. It copies with system calls, which nothing that the owner does can crash.
"""

import asyncio
import fcntl
import os
import secrets
from collections.abc import Callable
from functools import partial
from mmap import PAGESIZE

from gpu.segments import FILLED, HEADER_BYTES
from service.core.errors import Problem, Stalled, quote
from service.memory.arena import Arena, Lease
from service.memory.content import Content, InMemory, OnDisk
from service.memory.refcount import Held, in_thread

_NEEDED_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_BARRED_SEALS = fcntl.F_SEAL_WRITE | 0x10  # and F_SEAL_FUTURE_WRITE
_MOST_FOR_EACH_KEY = 128  # each takes a few descriptors
_POLL_SECONDS = 0.001


class Segment(Held):
    """It counts against the host budget until its owner has let go of it and no job uses it."""

    def __init__(self, file: OnDisk, owner: str, charge: Lease, forget: Callable[[str], None]) -> None:
        self.id = f"seg_{secrets.token_hex(12)}"
        self.file, self.owner = file.retain(), owner
        self.size = file.size - HEADER_BYTES
        self._charge, self._forget = charge, forget

    def _free(self) -> None:
        self._forget(self.id)
        self._charge.release()
        self.file.release()


class SegmentPart(Held):
    """A job's input, or the room for its answer."""

    def __init__(self, segment: Segment, start: int, size: int, overlaps: bool, timeout: float) -> None:
        """If it `overlaps`, the caller copies to or from it while the job runs."""
        self.segment, self.start, self.size, self.overlaps = segment.retain(), start, size, overlaps
        self._timeout = timeout

    def _free(self) -> None:
        self.segment.release()

    async def await_filled(self) -> None:
        descriptor, now = self.segment.file.descriptor, asyncio.get_running_loop().time
        until, read = now() + self._timeout, partial(os.pread, descriptor, 8, 8 * FILLED)
        while self.overlaps and int.from_bytes(await in_thread(read, self), "little") < self.start + self.size:
            if now() > until:
                raise Stalled
            await asyncio.sleep(_POLL_SECONDS)
        self.overlaps = False

    async def read(self, position: int, view: memoryview, owner: Held) -> None:
        await self.await_filled()
        await in_thread(partial(self.segment.file.fill, view, HEADER_BYTES + self.start + position), self, owner)

    async def write(self, data: Content) -> None:
        assert isinstance(data, InMemory) and data.size <= self.size
        try:
            await in_thread(partial(data.write_to, self.segment.file.descriptor, HEADER_BYTES + self.start), self, data)
        except OSError as error:
            raise Problem("conflict", f"The shared memory cannot be written: {error.strerror}. Share anew.") from None


class Segments:
    def __init__(self, arena: Arena, forget: Callable[[str], None], timeout: float) -> None:
        self._arena, self._forget, self._timeout = arena, forget, timeout
        self._attached: dict[str, Segment] = {}

    async def attach(self, file: OnDisk, owner: str) -> Segment:
        _check_sealed(file)
        charge = await self._arena.charge(file.size)
        self._arena.outlive_request(charge)
        if sum(segment.owner == owner for segment in self._attached.values()) >= _MOST_FOR_EACH_KEY:
            charge.release()
            detail = f"This key shares {_MOST_FOR_EACH_KEY} segments of memory already. Let go of some."
            raise Problem("quota_exceeded", detail)
        segment = Segment(file, owner, charge, self._forget)
        self._attached[segment.id] = segment
        return segment

    def detach(self, segment: Segment) -> None:
        self._attached.pop(segment.id).release()

    def part(self, owner: str, header: str) -> SegmentPart:
        """From a header of the form `ID START SIZE`, with `overlap` after it if the caller copies meanwhile."""
        id, *numbers = (words := header.removesuffix(" overlap")).split(" ")
        if len(numbers) != 2 or not all(word.isascii() and word.isdecimal() and len(word) < 20 for word in numbers):
            raise Problem("malformed_input", f"{quote(header)} names no shared memory. Give ID START SIZE.")
        if (segment := self._attached.get(id)) is None or segment.owner != owner:
            raise Problem("not_found", f"There is no shared memory {quote(id)}. Share it through the socket first.")
        start, size = map(int, numbers)
        if start + size > segment.size or (start and words != header):
            detail = f"The shared memory has {segment.size:,} bytes, and an overlap starts at 0. Name a part of it."
            raise Problem("malformed_input", detail)
        return SegmentPart(segment, start, size, words != header, self._timeout)


def _check_sealed(file: OnDisk) -> None:
    """Once the seals stand, the size that was read before them must still hold."""
    try:
        seals, flags = (fcntl.fcntl(file.descriptor, what) for what in (fcntl.F_GET_SEALS, fcntl.F_GETFL))
        is_sealed = seals & (_NEEDED_SEALS | _BARRED_SEALS) == _NEEDED_SEALS and flags & os.O_ACCMODE == os.O_RDWR
        # A hole in hugetlbfs is SIGBUS when the system has no huge page left.
        is_sound = is_sealed and os.fstatvfs(file.descriptor).f_bsize == PAGESIZE
    except OSError:
        is_sound = False
    if not is_sound or not HEADER_BYTES < file.size == os.fstat(file.descriptor).st_size:
        detail = (
            f"Shared memory is a writable memfd of over {HEADER_BYTES:,} bytes, "
            "with the seals F_SEAL_SHRINK, F_SEAL_GROW and F_SEAL_SEAL. Send such a one."
        )
        raise Problem("malformed_input", detail)
