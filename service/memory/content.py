"""Bytes at rest, in the arena or in a file, behind one interface."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpu.memory.units import MIB
from service.core.errors import Problem
from service.memory.arena import Lease
from service.memory.files import full_disk_reported, write_all
from service.memory.refcount import Held, in_thread

# One thread copies from the page cache at a fraction of the memory's speed.
_READERS = 8
_BYTES_PER_READER = 16 * MIB


@dataclass
class CacheTag:
    """Marks a dataset's bytes, which never change, and so may stay on the card."""

    id: str
    was_cached: bool = False  # at the end of its last job
    head: bytes | None = None  # its first bytes, which each job looks at


class InMemory(Held):
    tag: CacheTag | None = None

    def __init__(self, lease: Lease, start: int = 0, stop: int | None = None) -> None:
        self.lease = lease.retain()
        self.start = start
        self.size = (lease.size if stop is None else stop) - start
        self.offset = lease.offset + start
        self.view = lease.view[start : start + self.size]

    def _free(self) -> None:
        self.lease.release()

    async def read(self, position: int, size: int) -> bytes:
        return bytes(self.view[position : position + size])

    def write_to(self, descriptor: int, position: int) -> None:
        write_all(descriptor, self.view, position)

    def send_some(self, link: socket.socket, position: int, stop: int) -> int:
        # Not sendfile: the socket would still point at these pages after they are reused.
        return link.send(self.view[position:stop])


class OnDisk(Held):
    """Read with system calls, never mapped: a mapped file that is cut short kills its reader."""

    tag: CacheTag | None = None
    on_free: Callable[[], None] | None = None

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.stamp = self._current_stamp()
        self.size = self.stamp[0]

    def _free(self) -> None:
        if self.on_free:
            self.on_free()
        # The last close of a deleted file frees its blocks, which takes a while.
        asyncio.get_running_loop().run_in_executor(None, self.close)

    def close(self) -> None:
        os.close(self.descriptor)

    async def read(self, position: int, size: int) -> bytes:
        size = max(0, min(size, self.size - position))
        data = await in_thread(partial(os.pread, self.descriptor, size, position), self)
        if len(data) < size:
            raise self._changed()
        return data

    async def read_into(self, position: int, lease: Lease) -> None:
        view = lease.view
        share = max(_BYTES_PER_READER, -(-lease.size // _READERS))
        reads = (partial(self.fill, view[at : at + share], position + at) for at in range(0, lease.size, share))
        await asyncio.gather(*(in_thread(read, self, lease) for read in reads))
        await self.check_unchanged()

    async def write(self, data: "Content | bytes", position: int) -> None:
        with full_disk_reported():
            if isinstance(data, bytes):
                await in_thread(partial(write_all, self.descriptor, memoryview(data), position), self)
            else:
                await in_thread(partial(data.write_to, self.descriptor, position), self, data)

    async def settle(self, size: int) -> None:
        """For a file that another process has filled with this many bytes."""
        await in_thread(partial(os.ftruncate, self.descriptor, size), self)
        self.stamp, self.size = await in_thread(self._current_stamp, self), size

    async def identity(self) -> str:
        """The same under any name, and after a restart."""
        status = await in_thread(partial(os.fstat, self.descriptor), self)
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"

    async def check_unchanged(self) -> None:
        if await in_thread(self._current_stamp, self) != self.stamp:
            raise self._changed()

    def write_to(self, descriptor: int, position: int) -> None:
        done = 0
        while done < self.size:
            try:
                count = os.copy_file_range(self.descriptor, descriptor, self.size - done, done, position + done)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                os.lseek(descriptor, position + done, os.SEEK_SET)  # it is on another kind of file system
                count = os.sendfile(descriptor, self.descriptor, done, self.size - done)
            if not count:
                raise self._changed()
            done += count

    def send_some(self, link: socket.socket, position: int, stop: int) -> int:
        return os.sendfile(link.fileno(), self.descriptor, position, stop - position)

    def fill(self, view: memoryview, position: int) -> None:
        while view:
            if not (count := os.preadv(self.descriptor, [view], position)):
                raise self._changed()
            view, position = view[count:], position + count

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def _changed(self) -> Problem:
        return Problem("conflict", "The file changed while it was read. Try again once it is complete.")


Content = InMemory | OnDisk
