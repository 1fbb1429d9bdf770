"""The Unix socket. It speaks HTTP, but for a connection that starts with a zero byte and a descriptor.

That one shares a segment of memory for as long as it stays open. The zero is followed by the value of an Authorization
header and a line end. The server answers a line of JSON: the segment's `id`, or a problem.
"""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from gpu.memory.units import KIB
from service.core.errors import Problem, StartupError
from service.core.tenants import current_tenant
from service.engine.engine import Engine
from service.http.auth import SCRAPER, Keys
from service.memory.admission import Claim, current_claim
from service.memory.content import OnDisk

log = logging.getLogger("sortyard")

_BACKLOG = 2048
_LONGEST_GREETING = 8 * KIB
_PAUSE_SECONDS = 0.1  # when descriptors have run out


class LocalSocket:
    def __init__(self, path: Path, engine: Engine, keys: Keys, http: Callable[[], asyncio.Protocol]) -> None:
        self._path, self._engine, self._keys, self._http = path, engine, keys, http
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener = socket.socket(socket.AF_UNIX)

    @asynccontextmanager
    async def bound(self) -> AsyncIterator[None]:
        """Callers wait in the backlog until `start`."""
        with self._listener:
            try:
                self._bind()
            except OSError as error:
                raise StartupError(f"cannot listen on {self._path}; set SORTYARD_SOCKET to another: {error}") from None
            try:
                yield
            finally:
                self._path.unlink(missing_ok=True)
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self) -> None:
        self._spawn(self._accept())

    def _bind(self) -> None:
        if self._path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                with suppress(BlockingIOError):
                    try:
                        probe.connect(str(self._path))
                    except ConnectionRefusedError:  # its server was killed
                        self._path.unlink()
        self._listener.bind(str(self._path))
        # Like a port on loopback, it is open to all on this host, unless that would get around client certificates.
        self._path.chmod(0o660 if self._engine.settings.tls_client_ca_file else 0o666)
        self._listener.listen(_BACKLOG)
        self._listener.setblocking(False)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self) -> None:
        while True:
            try:
                self._spawn(self._serve((await asyncio.get_running_loop().sock_accept(self._listener))[0]))
            except OSError as error:
                log.warning("a connection to %s was not accepted: %s", self._path, error)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _serve(self, link: socket.socket) -> None:
        with link, suppress(OSError):  # a time-out too
            await asyncio.wait_for(_readable(link), self._engine.settings.upload_timeout)
            if link.recv(1, socket.MSG_PEEK) == b"\0":
                await self._share(link)
            else:
                await asyncio.get_running_loop().connect_accepted_socket(self._http, link.dup())

    async def _share(self, link: socket.socket) -> None:
        engine, loop = self._engine, asyncio.get_running_loop()
        greeting, descriptors, *_ = socket.recv_fds(link, _LONGEST_GREETING, 1)
        try:
            with ExitStack() as held:
                files = [held.enter_context(OnDisk(descriptor)) for descriptor in descriptors]
                owner = self._keys.owner(greeting[1:].decode("latin-1").rstrip("\n"))
                if owner == SCRAPER:
                    raise Problem("forbidden", f"The key named {SCRAPER} only reads /metrics. Use another.")
                if len(files) != 1:
                    raise Problem("malformed_input", "Send one descriptor with the first byte.")
                engine.readiness.check_accepting()
                current_tenant.set(engine.tenants[owner])
                current_claim.set(Claim(engine.arena.admission, owner))
                segment = await engine.segments.attach(files[0], owner)
        except Problem as problem:
            await loop.sock_sendall(link, problem.body() + b"\n")
            return
        try:
            await loop.sock_sendall(link, json.dumps({"id": segment.id}).encode() + b"\n")
            await _readable(link)
        finally:
            engine.segments.detach(segment)


async def _readable(link: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(link.fileno())
