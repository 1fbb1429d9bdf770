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

# Below this, handing over to a thread costs more than it saves.
WORTHWHILE_BYTES = 256 * KIB
# A transfer must move this much within each time-out, so a trickle cannot hold memory for ever.
PROGRESS_BYTES = 64 * KIB

_EXTENSION = "sortyard.direct"
_THREADS = 64
# A blocked thread looks at its time-out at least this often, as it may have been shortened.
_LONGEST_TICK_SECONDS = 0.25
_pool = ThreadPoolExecutor(_THREADS, "transfer")

# Given a socket and the bytes moved so far, moves some more and says how many.
Move = Callable[[socket.socket, int], int]


class DirectProtocol(HttpToolsProtocol):
    unparsed_body = 0  # bytes on the wire that the parser must not see

    def on_headers_complete(self) -> None:
        if self.scheme == "http":
            self.scope["extensions"] = {_EXTENSION: {"protocol": self}}
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        if self.unparsed_body:  # the rest of a body whose request was refused
            dropped = min(self.unparsed_body, len(data))
            self.unparsed_body -= dropped
            data = data[dropped:]
        super().data_received(data)


class Link(Held):
    """One request's use of its socket, with a thread set aside for it."""

    in_use = 0

    def __init__(self, protocol: DirectProtocol, timeout: float) -> None:
        self._socket = socket.socket(fileno=os.dup(protocol.transport.get_extra_info("socket").fileno()))
        self._protocol = protocol
        self._cycle = protocol.cycle
        self.timeout = timeout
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
        done, mark, marked_at = 0, 0, time.monotonic()
        with self._blocking():
            while done < size:
                with suppress(BlockingIOError):
                    if not (moved := move(self._socket, done)):
                        raise ConnectionResetError
                    done += moved
                if done - mark >= PROGRESS_BYTES:
                    mark, marked_at = done, time.monotonic()
                elif done < size and time.monotonic() - marked_at >= self.timeout:
                    raise Stalled

    @contextmanager
    def _blocking(self) -> Iterator[None]:
        """One long system call, not thousands that each take the GIL back.

        The mode is shared with the event loop's descriptor, which is paused and has nothing to write.
        """
        seconds = min(self.timeout / 8, _LONGEST_TICK_SECONDS)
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


def hang_up(scope: Mapping[str, Any]) -> None:
    """Drops the connection now. An ordinary close would wait for a caller who is not reading."""
    if protocol := _protocol_of(scope):
        protocol.cycle.disconnected = True
        protocol.transport.abort()


def borrow(scope: Mapping[str, Any], timeout: float) -> Link | None:
    protocol = _protocol_of(scope)
    if protocol is None or Link.in_use >= _THREADS:
        return None
    # With pipelining the parser has moved on to a later request.
    if protocol.cycle.scope is not scope or protocol.cycle.waiting_for_100_continue:
        return None
    if protocol.transport.is_closing() or protocol.transport.get_write_buffer_size():
        return None
    try:
        return Link(protocol, timeout)
    except OSError:  # out of descriptors
        return None
