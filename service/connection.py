"""One HTTP connection, and the limits on a caller who is idle, does not read, or sends far ahead.

This file and direct.py lean on uvicorn's internals, which is why uvicorn's version is bounded.
"""

import asyncio
from collections.abc import Mapping, Sized
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from service.pace import Pace

_EXTENSION = "sortyard.connection"
_LOOKS_PER_KEEP_ALIVE = 5


class _Flow(FlowControl):
    """Reads no more while pipelined requests wait. uvicorn would read thousands for each one that it answers."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Dropped when it goes for the keep-alive time with no request under way, or with an answer stuck.

    uvicorn's own timer starts only after an answer, and any byte stops it for good. The one in its place belongs
    to the connection, so that a request pays nothing for it.
    """

    unparsed_body = 0  # bytes on the wire that the parser must not see
    _running: RequestResponseCycle | None = None  # with pipelining, `cycle` is a later request's
    # Both are since the last look.
    _arrived_bytes = 0
    _is_stuck = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._look_later(Pace(self.timeout_keep_alive))

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        self._disconnect_request()
        super().connection_lost(exc)

    def abort(self) -> None:
        self._disconnect_request()
        self.transport.abort()

    def _disconnect_request(self) -> None:
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def _look_later(self, pace: Pace) -> None:
        seconds = self.timeout_keep_alive / _LOOKS_PER_KEEP_ALIVE
        was_between = self.cycle is None or self.cycle.response_complete
        self._arrived_bytes, self._is_stuck = 0, self.flow.write_paused
        self._next_look = self.loop.call_later(seconds, self._look, pace, seconds, self.cycle, was_between)

    def _look(self, pace: Pace, seconds: float, last_cycle: object, was_between: bool) -> None:
        if was_between and self.cycle is last_cycle:
            # The rest of a refused body earns time, since many callers send it all before they read. A head does not.
            is_head = self.cycle is None or self.cycle.scope is not self.scope
            pace.note(0 if is_head else self._arrived_bytes, seconds)
        elif self._is_stuck:
            pace.note(0, seconds)
        else:
            pace = Pace(self.timeout_keep_alive)
        if pace.seconds_left > 0:
            self._look_later(pace)
        else:
            self.abort()

    def resume_writing(self) -> None:
        self._is_stuck = False
        super().resume_writing()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # all that it would do, but for its timer
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        self.scope["extensions"] = {_EXTENSION: {"connection": self}}
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        self._arrived_bytes += len(data)
        if self.unparsed_body:  # the rest of a body whose request was refused
            dropped = min(self.unparsed_body, len(data))
            self.unparsed_body -= dropped
            data = data[dropped:]
        super().data_received(data)


def connection_of(scope: Mapping[str, Any]) -> Connection | None:
    """None under another server."""
    connection: Connection | None = scope.get("extensions", {}).get(_EXTENSION, {}).get("connection")
    return connection


def has_arrived(scope: Mapping[str, Any]) -> bool:
    """Whether ASGI's `receive` is known to return at once, and so needs no timer."""
    connection = connection_of(scope)
    return connection is not None and connection.cycle.scope is scope and connection.cycle.message_event.is_set()


def hang_up(scope: Mapping[str, Any]) -> None:
    """Drops the connection now. An ordinary close would wait for a caller who is not reading."""
    if connection := connection_of(scope):
        connection.abort()
