"""Large bodies, straight between arrays and sockets on plain threads.

httpx copies each byte several times while it holds the GIL, which caps it near 1 GB/s.
"""

import http.client
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol
from urllib.parse import urlencode, urlsplit

import numpy as np
from numpy.typing import NDArray

from sortyard import _retry
from sortyard._errors import Error, from_answer, unreachable
from sortyard._idle import IdleConnections
from sortyard._query import Query
from sortyard._wire import Answer, Payload, body_of, new_body

MIB = 1 << 20
CONNECT_SECONDS = 10.0
UNIX = "unix://"

_STREAMS = 8
_SMALLEST_PART, _LARGEST_PART = 2 * MIB, 128 * MIB  # the largest is what a broken connection costs
_STEP = 8 * MIB  # between reports of progress
_POURED = MIB  # into a sink at a time
_PART_SILENCE_SECONDS = 300.0  # the last part of a durable upload waits for the disk

# Told a stage ("upload" or "download"), the bytes just moved, and the stage's total.
Progress = Callable[[str, int, int], None]


class Sink(Protocol):
    """Takes a large answer in place of memory, from several threads. The `Answer` then has an empty body."""

    def clear(self) -> None: ...

    def write(self, piece: memoryview, position: int) -> None: ...


@dataclass(frozen=True)
class Server:
    url: str
    headers: dict[str, str]
    timeout: float | None
    tls: ssl.SSLContext | None
    progress: Progress | None = None
    idle: IdleConnections = field(default_factory=IdleConnections)

    @property
    def socket_path(self) -> str | None:
        return self.url.removeprefix(UNIX) if self.url.startswith(UNIX) else None

    @property
    def base(self) -> str:
        """What the routes follow."""
        return "http://localhost" if self.socket_path else self.url

    def connect_locally(self, timeout: float | None) -> socket.socket:
        with ExitStack() as undo:
            link = undo.enter_context(socket.socket(socket.AF_UNIX))
            link.connect(self.socket_path or "")
            link.settimeout(timeout)
            undo.pop_all()
        return link


class Transfer:
    """One bulk transfer. It blocks, and `cancel` ends it from another thread."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._address = urlsplit(server.base)
        self._stopped = threading.Event()
        self._sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        self._stopped.set()
        for link in list(self._sockets):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def post(
        self, path: str, query: Query, payload: Payload, repeatable: bool, headers: Mapping[str, str], sink: Sink | None
    ) -> Answer:
        with self._connection(self._server.timeout, repeatable, self._server.idle) as connection:
            headers = {**headers, "content-type": payload.media_type, "content-length": str(payload.size)}
            target = f"{path}?{urlencode(query, doseq=True)}"
            self._send(connection, "POST", target, headers, payload.buffers, payload.size)
            return self._read_answer(connection, sink)

    def get(self, path: str, query: Query) -> Answer:
        with self._connection(self._server.timeout, True, self._server.idle) as connection:
            self._send(connection, "GET", f"{path}?{urlencode(query, doseq=True)}", {})
            return self._read_answer(connection, None)

    def upload(self, id: str, payload: Payload) -> None:
        def put(connection: http.client.HTTPConnection, start: int, stop: int) -> None:
            target, headers = f"/v1/datasets/{id}?offset={start}", {"content-length": str(stop - start)}
            self._send(connection, "PUT", target, headers, payload.between(start, stop), payload.size)
            _checked(connection.getresponse()).read()

        self._in_parts(payload.size, put)

    def download(self, path: str, size: int, sink: Sink | None) -> Answer:
        sink = _cleared_for(sink, size)
        answer = Answer(200, {}, new_body(0 if sink else size))

        def get(connection: http.client.HTTPConnection, start: int, stop: int) -> None:
            whole = stop - start == size
            self._send(connection, "GET", path, {} if whole else {"range": f"bytes={start}-{stop - 1}"})
            response = _checked(connection.getresponse())
            if response.length != stop - start:
                raise Error("The server did not send the bytes that were asked for. Is a proxy dropping Range?")
            answer.headers = _headers(response)
            if sink:
                self._pour(response, sink, start, size)
            else:
                self._read(response, answer.body[start:stop], size)

        self._in_parts(size, get)
        return answer

    def _in_parts(self, size: int, move: Callable[[http.client.HTTPConnection, int, int], None]) -> None:
        # As many parts for each stream, so that all finish together.
        streams = max(1, min(_STREAMS, size // _SMALLEST_PART))
        total = streams * max(1, -(-size // (streams * _LARGEST_PART)))
        parts = deque((size * number // total, size * (number + 1) // total) for number in range(total))
        failures: list[BaseException] = []

        def stream() -> None:
            try:
                with suppress(IndexError):
                    while True:
                        self._move_part(move, *parts.popleft())
            except BaseException as error:
                failures.append(error)
                self.cancel()

        with ThreadPoolExecutor(streams, "sortyard") as pool:
            try:
                for started in [pool.submit(stream) for _ in range(streams)]:
                    started.result()
            except BaseException:
                self.cancel()
                raise
        if failures:
            raise failures[0]

    def _move_part(self, move: Callable[[http.client.HTTPConnection, int, int], None], start: int, stop: int) -> None:
        for attempt in count(1):
            try:
                with self._connection(self._server.timeout or _PART_SILENCE_SECONDS, True, None) as connection:
                    return move(connection, start, stop)
            except Error as error:
                if (seconds := _retry.delay(error, attempt)) is None or self._stopped.wait(seconds):
                    error._may_repeat = False
                    raise

    @contextmanager
    def _connection(
        self, timeout: float | None, repeatable: bool, idle: IdleConnections | None
    ) -> Iterator[http.client.HTTPConnection]:
        host, tls = self._address.netloc.rpartition("@")[2], self._server.tls
        connection = (
            http.client.HTTPSConnection(host, timeout=CONNECT_SECONDS, context=tls)
            if tls
            else http.client.HTTPConnection(host, timeout=CONNECT_SECONDS)
        )
        link = None
        try:
            if kept := idle and idle.take():
                connection.sock = kept
            elif self._server.socket_path:
                connection.sock = self._server.connect_locally(timeout)
            else:
                connection.connect()
            self._sockets.add(link := connection.sock)
            if self._stopped.is_set():
                raise Error("The transfer was cancelled.")
            link.settimeout(timeout)
            yield connection
            self._sockets.discard(link)
            if idle and connection.sock and not self._stopped.is_set():  # neither the server nor `cancel` closes it
                connection.sock = None
                idle.keep(link)
        except (OSError, http.client.HTTPException) as error:
            may_repeat = link is None or (repeatable and not (isinstance(error, TimeoutError) and self._server.timeout))
            raise unreachable(self._server.url, error, may_repeat) from error
        finally:
            self._sockets.discard(link)
            connection.close()

    def _send(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        target: str,
        headers: dict[str, str],
        body: Iterable[memoryview] = (),
        total: int = 0,
    ) -> None:
        connection.request(method, self._address.path + target, headers=self._server.headers | headers)
        # A server that refuses early may close; its answer then says more than the broken pipe.
        with suppress(BrokenPipeError, ConnectionResetError):
            for buffer in body:
                for start in range(0, len(buffer), _STEP):
                    connection.sock.sendall(piece := buffer[start : start + _STEP])
                    self._report("upload", len(piece), total)

    def _read_answer(self, connection: http.client.HTTPConnection, sink: Sink | None) -> Answer:
        response = _checked(connection.getresponse())
        if sink := _cleared_for(sink, response.length):
            self._pour(response, sink, 0, response.length or 0)
            body = new_body(0)
        elif response.length is None:  # a proxy has made it chunked
            body = body_of(response.read())
        else:
            self._read(response, body := new_body(response.length), body.size)
        return Answer(response.status, _headers(response), body)

    def _read(self, response: http.client.HTTPResponse, target: NDArray[np.uint8], total: int) -> None:
        view = target.data
        while view:
            if not (size := response.readinto(view[:_STEP])):
                raise ConnectionResetError("the answer was cut short")
            view = view[size:]
            self._report("download", size, total)

    def _pour(self, response: http.client.HTTPResponse, sink: Sink, position: int, total: int) -> None:
        room = new_body(_POURED).data
        while size := response.readinto(room):
            sink.write(room[:size], position)
            position += size
            self._report("download", size, total)
        if response.length:
            raise ConnectionResetError("the answer was cut short")

    def _report(self, stage: str, size: int, total: int) -> None:
        if self._server.progress:
            self._server.progress(stage, size, total)


def _cleared_for(sink: Sink | None, size: int | None) -> Sink | None:
    """None for an answer that is small enough to be held in memory."""
    if not sink or (size is not None and size <= _POURED):
        return None
    sink.clear()
    return sink


def _headers(response: http.client.HTTPResponse) -> dict[str, str]:
    return {name.lower(): value for name, value in response.getheaders()}


def _checked(response: http.client.HTTPResponse) -> http.client.HTTPResponse:
    if response.status >= 300:
        raise from_answer(response.status, _headers(response), response.read())
    return response
