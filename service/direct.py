"""Direct transfer: a thread moves a large body between the socket and the arena.

Through ASGI every byte is copied several times on the event loop. This is the one file that leans
on uvicorn's internals, which is why uvicorn's version is bounded. Under TLS, another server, or
with every thread busy, `borrow` gives nothing and the caller uses plain ASGI.
"""

import asyncio
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gpu.memory.units import KIB
from service.errors import ClientGone, Stalled
from service.holding import Held, in_thread
from service.threads import start_all

# Below this, handing over to a thread costs more than it saves.
WORTHWHILE_BYTES = 256 * KIB
# A transfer must move this much within each time-out.
PROGRESS_BYTES = 64 * KIB
# It must also average this after a grace of one time-out, or a trickle could hold a gigabyte for days.
LEAST_BYTES_PER_SECOND = 64 * KIB

_EXTENSION = "sortyard.direct"
_THREADS = 64
# A blocked thread looks at its time-out at least this often, as it may have been shortened.
_LONGEST_TICK_SECONDS = 0.25
_LOOKS_PER_KEEP_ALIVE = 5
_pool = ThreadPoolExecutor(_THREADS, "transfer")

# Given a socket and the bytes moved so far, moves some more and says how many.
Move = Callable[[socket.socket, int], int]


def start_threads() -> None:
    start_all(_pool, _THREADS)


class Pace:
    """Whether a caller keeps up. Only time spent waiting for it counts."""

    __slots__ = ("_credit", "_stalled_for", "_unmarked_bytes", "timeout")

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._credit = timeout
        self._stalled_for = 0.0
        self._unmarked_bytes = 0

    @property
    def seconds_left(self) -> float:
        return min(self._credit, self.timeout - self._stalled_for)

    def note(self, moved: int, waited: float) -> None:
        self._credit += moved / LEAST_BYTES_PER_SECOND - waited
        self._stalled_for += waited
        self._unmarked_bytes += moved
        if self._unmarked_bytes >= PROGRESS_BYTES:
            self._unmarked_bytes, self._stalled_for = 0, 0.0


class DirectProtocol(HttpToolsProtocol):
    """Also drops a connection that goes for the keep-alive time with no request under way.

    uvicorn's own timer starts only after an answer, and any byte stops it for good. The one in its place belongs
    to the connection, so that a request pays nothing for it.
    """

    unparsed_body = 0  # bytes on the wire that the parser must not see
    _arrived_bytes = 0  # since the last look

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later(Pace(self.timeout_keep_alive))

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look_later(self, pace: Pace) -> None:
        seconds = self.timeout_keep_alive / _LOOKS_PER_KEEP_ALIVE
        was_between = self.cycle is None or self.cycle.response_complete
        self._arrived_bytes = 0
        self._next_look = self.loop.call_later(seconds, self._look, pace, seconds, self.cycle, was_between)

    def _look(self, pace: Pace, seconds: float, last_cycle: object, was_between: bool) -> None:
        if was_between and self.cycle is last_cycle:
            # The rest of a refused body earns time, since many callers send it all before they read. A head does not.
            is_head = self.cycle is None or self.cycle.scope is not self.scope
            pace.note(0 if is_head else self._arrived_bytes, seconds)
        else:
            pace = Pace(self.timeout_keep_alive)
        if pace.seconds_left > 0:
            self._look_later(pace)
        else:
            self.transport.abort()

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # all that it would do, but for its timer
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        if self.scheme == "http":
            self.scope["extensions"] = {_EXTENSION: {"protocol": self}}
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        self._arrived_bytes += len(data)
        if self.unparsed_body:  # the rest of a body whose request was refused
            dropped = min(self.unparsed_body, len(data))
            self.unparsed_body -= dropped
            data = data[dropped:]
        super().data_received(data)


class Link(Held):
    """One request's use of its socket, with a thread set aside for it."""

    in_use = 0

    def __init__(self, protocol: DirectProtocol, pace: Pace) -> None:
        self._socket = socket.socket(fileno=os.dup(protocol.transport.get_extra_info("socket").fileno()))
        self._protocol = protocol
        self._cycle = protocol.cycle
        self._pace = pace
        Link.in_use += 1

    def _free(self) -> None:
        Link.in_use -= 1
        self._socket.close()

    def take_body(self, outstanding: int) -> bytes:
        """Takes the rest of the body from uvicorn, and returns the part that it has read already."""
        protocol, cycle = self._protocol, self._cycle
        protocol.flow.pause_reading()
        buffered, cycle.body = bytes(cycle.body), bytearray()
        cycle.message_event.clear()
        if cycle.more_body:
            cycle.more_body = False
            protocol.unparsed_body = outstanding - len(buffered)
            protocol.parser = httptools.HttpRequestParser(protocol)  # for the next request
            protocol.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return buffered

    async def receive_into(self, view: memoryview, owner: Held) -> None:
        await self._transfer(lambda link, done: link.recv_into(view[done:], 0, socket.MSG_WAITALL), len(view), owner)
        self._protocol.unparsed_body -= len(view)

    async def send(self, move: Move, size: int, owner: Held) -> None:
        self._protocol.flow.pause_reading()
        try:
            await self._transfer(move, size, owner)
        except Stalled:
            self._hang_up()
            raise ClientGone from None
        self._cycle.expected_content_length -= size

    async def _transfer(self, move: Move, size: int, owner: Held) -> None:
        try:
            await in_thread(lambda: self._pump(move, size), self, owner, pool=_pool)
        except asyncio.CancelledError:
            self._hang_up()
            raise
        except OSError:
            self._hang_up()
            raise ClientGone from None

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread
        hang_up(self._cycle.scope)

    def _pump(self, move: Move, size: int) -> None:
        done, noted_at = 0, time.monotonic()
        with self._blocking():
            while done < size:
                moved = 0
                with suppress(BlockingIOError):
                    if not (moved := move(self._socket, done)):
                        raise ConnectionResetError
                now = time.monotonic()
                self._pace.note(moved, now - noted_at)
                done, noted_at = done + moved, now
                if done < size and self._pace.seconds_left <= 0:
                    raise Stalled

    @contextmanager
    def _blocking(self) -> Iterator[None]:
        """One long system call, not thousands that each take the GIL back.

        The mode is shared with the event loop's descriptor, which is paused and has nothing to write.
        """
        seconds = min(self._pace.timeout / 8, _LONGEST_TICK_SECONDS)
        tick = struct.pack("ll", *divmod(max(1, int(seconds * 1e6)), 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tick)
        self._socket.setblocking(True)
        try:
            yield
        finally:
            self._socket.setblocking(False)


def _protocol_of(scope: Mapping[str, Any]) -> DirectProtocol | None:
    protocol: DirectProtocol | None = scope.get("extensions", {}).get(_EXTENSION, {}).get("protocol")
    return protocol


def has_arrived(scope: Mapping[str, Any]) -> bool:
    """Whether ASGI's `receive` is known to return at once, and so needs no timer."""
    protocol = _protocol_of(scope)
    return protocol is not None and protocol.cycle.scope is scope and protocol.cycle.message_event.is_set()


def hang_up(scope: Mapping[str, Any]) -> None:
    """Drops the connection now. An ordinary close would wait for a caller who is not reading."""
    if protocol := _protocol_of(scope):
        protocol.cycle.disconnected = True
        protocol.transport.abort()


def borrow(scope: Mapping[str, Any], pace: Pace) -> Link | None:
    protocol = _protocol_of(scope)
    if protocol is None or Link.in_use >= _THREADS:
        return None
    # With pipelining the parser has moved on to a later request.
    if protocol.cycle.scope is not scope or protocol.cycle.waiting_for_100_continue:
        return None
    if protocol.transport.is_closing() or protocol.transport.get_write_buffer_size():
        return None
    try:
        return Link(protocol, pace)
    except OSError:  # out of descriptors
        return None
