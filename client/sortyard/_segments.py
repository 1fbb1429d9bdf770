"""Memory that is shared with a server on this host, through its Unix socket."""

import json
import mmap
import os
import socket
import threading
import time
import weakref
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sortyard._bulk import Server
from sortyard._errors import from_answer, unreachable
from sortyard._idle import has_ended

# The layout is the server's: three counters in a header, and then the items.
_HEADER_BYTES = 1 << 16
FILLED, DELIVERED, ATTEMPTS = range(3)

_IDLE_SECONDS = 30.0  # for which a staging segment is kept, and counts against the server's budget


class Segment:
    def __init__(self, server: Server, size: int) -> None:
        import fcntl  # late, since the client loads on Windows too

        self._server = server
        self._link: socket.socket | None = None
        self._lock = threading.Lock()
        self._id = ""
        self._descriptor = descriptor = os.memfd_create("sortyard", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _HEADER_BYTES + size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        self.attached()  # before it has pages, which the server may refuse
        try:
            os.posix_fallocate(descriptor, 0, _HEADER_BYTES + size)
            self._map = mmap.mmap(descriptor, _HEADER_BYTES + size)
        except OSError as error:
            self.close()
            raise MemoryError(f"no {size:,} bytes of shared memory: {error.strerror}") from None
        self.size = size
        self.counters = memoryview(self._map)[:_HEADER_BYTES].cast("Q")
        self.address = self.items().ctypes.data

    def items(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._map, np.uint8, offset=_HEADER_BYTES)

    def attached(self) -> str:
        """Its id on the server, which is another after a restart of that."""
        with self._lock:
            if self._link is None or has_ended(self._link):
                self.close()
                self._attach()
            return self._id

    def close(self) -> None:
        """The server lets go of it. Its items stay for as long as any array has them."""
        if link := self._link:
            self._link = None
            link.close()

    def _attach(self) -> None:
        server = self._server
        try:
            self._link = link = server.connect_locally(server.timeout)
            greeting = f"\0{server.headers.get('authorization', '')}\n".encode()
            socket.send_fds(link, [greeting], [self._descriptor])
            with link.makefile("rb") as lines:
                answer = json.loads(line := lines.readline())
        except (OSError, ValueError) as error:
            self.close()
            raise unreachable(server.url, error, may_repeat=True) from error
        if "id" not in answer:
            self.close()
            raise from_answer(answer["status"], {}, line)
        self._id = answer["id"]


class Segments:
    """A client's own: those that hold the caller's arrays, and those through which other arrays pass."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._of_arrays: set[Segment] = set()
        self._idle: dict[Segment, float] = {}  # since when
        self._timer: threading.Timer | None = None
        self._process = os.getpid()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        self._of_arrays.add(segment := Segment(self._server, max(size, 1)))
        items = segment.items()  # the base of every view of it
        weakref.finalize(items, self._forget, segment)
        return np.ndarray(shape, dtype, items)

    def holding(self, array: NDArray[Any]) -> tuple[Segment, int] | None:
        """The segment in which a contiguous array lies, and where."""
        address = array.ctypes.data
        for segment in self._of_arrays.copy():
            if segment.address <= address <= segment.address + segment.size - array.nbytes:
                return segment, address - segment.address
        return None

    def borrow(self, size: int) -> Segment:
        with self._lock:
            if self._process != os.getpid():  # the parent of a fork goes on using these
                self._idle, self._timer, self._process = {}, None, os.getpid()
            if fitting := [segment for segment in self._idle if segment.size >= size]:
                del self._idle[found := min(fitting, key=lambda segment: segment.size)]
                return found
        self.drop_idle()  # they are too small
        step = 1 << max(0, size.bit_length() - 4)  # so that arrays that grow slowly do not each need a new one
        return Segment(self._server, size + -size % step)

    def give_back(self, segment: Segment) -> None:
        with self._lock:
            self._idle[segment] = time.monotonic()
            self._look_later()

    def drop_idle(self, for_seconds: float = 0) -> None:
        with self._lock:
            for segment in [one for one, since in self._idle.items() if time.monotonic() - since >= for_seconds]:
                del self._idle[segment]
                segment.close()

    def close(self) -> None:
        self.drop_idle()
        if self._timer:
            self._timer.cancel()
        for segment in self._of_arrays.copy():
            segment.close()

    def _look_later(self) -> None:
        if self._idle and self._timer is None:
            self._timer = threading.Timer(_IDLE_SECONDS / 2, self._look)
            self._timer.daemon = True
            self._timer.start()

    def _look(self) -> None:
        self.drop_idle(_IDLE_SECONDS)
        with self._lock:
            self._timer = None
            self._look_later()

    def _forget(self, segment: Segment) -> None:
        self._of_arrays.discard(segment)
        segment.close()
