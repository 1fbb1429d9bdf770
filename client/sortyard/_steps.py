"""Procedures are generators of steps, so they are written once and run by either driver."""

import asyncio
import os
import ssl
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx

from sortyard._bulk import CONNECT_SECONDS, UNIX, Server, Transfer
from sortyard._errors import Error, from_answer, unreachable
from sortyard._query import Query
from sortyard._segments import Segments
from sortyard._wire import Answer, Payload, body_of

T = TypeVar("T")

_GRACE_SECONDS = 1.0


@dataclass
class Request:
    method: str
    path: str
    query: Query = field(default_factory=dict)
    payload: Payload | None = None
    repeatable: bool = True  # harmless if the server got it already
    # It makes or deletes a dataset, so a cancelled procedure lets it end, and deletes what it made.
    finishes_if_cancelled: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None  # for a client that has none


@dataclass
class BulkTransfer:
    run: Callable[[Transfer], Any]


@dataclass
class LocalWork:
    """Work on this machine. If it is `slow`, it is kept off the event loop."""

    run: Callable[[], Any]
    slow: bool


@dataclass
class Pause:
    seconds: float


class OwnSegments:
    """Gives the client's shared memory, or None if its server is not reached by a Unix socket."""


Step = Request | BulkTransfer | LocalWork | Pause | OwnSegments
Procedure = Generator[Step, Any, T]


def locate(url: str, api_key: str | None, timeout: float | None) -> Server:
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    is_https = not url.startswith(UNIX + "/") and _scheme(url) == "https"
    if api_key and not (api_key.isascii() and api_key.strip().isprintable()):
        raise ValueError("an API key is printable ASCII")
    headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    return Server(url, headers, timeout, ssl.create_default_context() if is_https else None)


def _scheme(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ValueError(f"{url!r} is not a URL: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ValueError(f"{url!r} is not an http or https URL, nor {UNIX} and a socket's absolute path")
    return parsed.scheme


def _settings(server: Server) -> dict[str, Any]:
    # Bulk transfers connect directly, so proxy variables must not send the other calls elsewhere.
    timeout = httpx.Timeout(server.timeout, connect=CONNECT_SECONDS)
    verify = server.tls or False  # a plain http URL is spared loading the certificates
    return {"headers": server.headers, "timeout": timeout, "verify": verify, "trust_env": False}


def _request(server: Server, step: Request) -> dict[str, Any]:
    request: dict[str, Any] = {"method": step.method, "url": server.base + step.path, "params": step.query}
    request["headers"] = dict(step.headers)
    if step.payload:
        request["content"], request["headers"]["content-type"] = b"".join(step.payload.buffers), step.payload.media_type
    if step.timeout and server.timeout is None:
        request["timeout"] = httpx.Timeout(step.timeout, connect=CONNECT_SECONDS)
    return request


def _answer(response: httpx.Response) -> Answer:
    if response.status_code >= 300:
        raise from_answer(response.status_code, response.headers, response.content)
    return Answer(response.status_code, response.headers, body_of(response.content))


def _failure(server: Server, step: Request, error: httpx.TransportError) -> Error:
    unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    return unreachable(server.url, error, unsent or (step.repeatable and not isinstance(error, httpx.TimeoutException)))


class _BaseDriver:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._segments = Segments(server) if server.socket_path and hasattr(os, "memfd_create") else None

    def _close_bulk(self) -> None:
        self.server.idle.close()
        if self._segments:
            self._segments.close()

    def _note(self, error: BaseException) -> None:
        """Its own idle segments may be what the server lacks."""
        if self._segments and isinstance(error, Error) and error.status in (429, 507):
            self._segments.drop_idle()


class Driver(_BaseDriver):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        transport = httpx.HTTPTransport(uds=server.socket_path, verify=False) if server.socket_path else None
        self.http = httpx.Client(transport=transport, **_settings(server))

    def close(self) -> None:
        self.http.close()
        self._close_bulk()

    def run(self, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Step] = procedure.send
        outcome: Any = None
        while True:
            try:
                step = resume(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                resume, outcome = procedure.send, self._perform(step)
            except BaseException as error:  # an interrupted procedure still cleans up
                self._note(error)
                resume, outcome = procedure.throw, error

    def _perform(self, step: Step) -> Any:
        if isinstance(step, OwnSegments):
            return self._segments
        if isinstance(step, Pause):
            return time.sleep(step.seconds)
        if isinstance(step, LocalWork):
            return step.run()
        if isinstance(step, BulkTransfer):
            return step.run(Transfer(self.server))
        try:
            return _answer(self.http.request(**_request(self.server, step)))
        except httpx.TransportError as error:
            raise _failure(self.server, step, error) from error


class AsyncDriver(_BaseDriver):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        transport = httpx.AsyncHTTPTransport(uds=server.socket_path, verify=False) if server.socket_path else None
        self.http = httpx.AsyncClient(transport=transport, **_settings(server))

    async def close(self) -> None:
        await self.http.aclose()
        self._close_bulk()

    async def run(self, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Step] = procedure.send
        outcome: Any = None
        while True:
            try:
                step = resume(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            try:
                resume, outcome = procedure.send, await self._perform(step)
            except GeneratorExit:
                raise
            except BaseException as error:  # a cancelled procedure still cleans up
                self._note(error)
                resume, outcome = procedure.throw, error

    async def _perform(self, step: Step) -> Any:
        if isinstance(step, OwnSegments):
            return self._segments
        if isinstance(step, Pause):
            return await asyncio.sleep(step.seconds)
        if isinstance(step, LocalWork):
            return await asyncio.to_thread(step.run) if step.slow else step.run()
        if isinstance(step, BulkTransfer):
            return await self._transfer(step)
        if not step.finishes_if_cancelled:
            return await self._call(step)
        call = asyncio.ensure_future(self._call(step))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            # A long job is simply dropped; the server then stores nothing.
            await asyncio.wait([call], timeout=_GRACE_SECONDS)
            if not call.cancel() and not call.exception() and (made := call.result().headers.get("location")):
                with suppress(Error):
                    await self._call(Request("DELETE", f"/v1/datasets/{made.rpartition('/')[2]}"))
            raise

    async def _call(self, step: Request) -> Answer:
        try:
            return _answer(await self.http.request(**_request(self.server, step)))
        except httpx.TransportError as error:
            raise _failure(self.server, step, error) from error

    async def _transfer(self, step: BulkTransfer) -> Any:
        # A thread of its own: a job can take long, and must not starve the loop's shared pool.
        transfer, pool = Transfer(self.server), ThreadPoolExecutor(1, "sortyard")
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, step.run, transfer)
        finally:
            transfer.cancel()
            pool.shutdown(wait=False)
