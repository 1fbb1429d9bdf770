"""`sortyard serve`: uvicorn, with a drain that keeps the probes answering."""

import asyncio
import gc
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from gpu.cores import usable_cores
from service.app.service import Service
from service.app.tls import server_context
from service.core.errors import StartupError
from service.core.flags import run_command, settings_parser
from service.core.settings import Settings
from service.core.threads import start_all
from service.http.connection import Connection
from service.http.local_socket import LocalSocket
from service.http.socket_transfer import start_threads
from service.memory.head_start import HeadStart
from service.storage.handed_files import HandedFiles

# Longer than the idle time of common clients and proxies, so that they close first.
_KEEP_ALIVE_SECONDS = 75
# More than a crowd of requests keeps alive. At Python's default, collections take a twentieth of a busy loop's time.
_YOUNG_OBJECTS = 10_000


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings, arena_fd: int | None = None) -> None:
        tls, service = server_context(settings), Service(settings, arena_fd)
        config = uvicorn.Config(
            self._build_app,
            factory=True,
            host=settings.host,
            port=settings.port,
            root_path=settings.root_path or "",
            http=Connection,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # It ends stalled answers too, so it may not be the shorter of the two.
            timeout_keep_alive=max(_KEEP_ALIVE_SECONDS, settings.upload_timeout),  # type: ignore[arg-type]
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._service, self._engine, self._readiness = service, service.engine, service.engine.readiness
        self._drained_by = 0.0
        self._local = settings.socket and LocalSocket(settings.socket, service.engine, service.keys, self._connection)

    def _build_app(self) -> ASGIApp:
        from service.app.factory import build_routes  # FastAPI takes as long to import as the worker to start

        return build_routes(self._service, starts_service=False).with_fast_path

    def _connection(self) -> Connection:
        return Connection(self.config, self.server_state, self.lifespan.state)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        threads = min(32, usable_cores() + 4)  # as many as asyncio's own pool could grow to
        asyncio.get_running_loop().set_default_executor(start_all(ThreadPoolExecutor(threads, "files"), threads))
        try:  # uvicorn binds only after the worker has been started and stored jobs resumed
            bind = asyncio.get_running_loop().create_server
            (await bind(asyncio.Protocol, self.config.host, self.config.port, start_serving=False)).close()
        except OSError as error:
            raise self._cannot_listen(error) from None
        async with self._local.bound() if self._local else nullcontext(), self._service.running():
            await self._engine.supervisor.spawned()
            start_threads()
            await super().serve(sockets)
            if self._engine.supervision.done():
                await self._engine.supervision  # raises why the first worker did not start

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.resume_jobs()
        gc.freeze()  # a full collection over all that was imported would stall the probes
        gc.set_threshold(_YOUNG_OBJECTS)
        try:
            await super().startup(sockets)
        except SystemExit as exit:  # the port was taken meanwhile, and uvicorn's code is ours for exhausted memory
            raise self._cannot_listen(exit.__context__) from None
        if self._local:
            self._local.start()

    def _cannot_listen(self, cause: BaseException | None) -> StartupError:
        where = f"{self.config.host}, port {self.config.port}"
        return StartupError(f"cannot listen on {where}; set SORTYARD_PORT or SORTYARD_HOST to another: {cause}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains; a second one ends the drain."""
        self._drained_by = 0.0 if self._readiness.draining else time.monotonic() + self._service.settings.drain_timeout
        self._readiness.draining = True

    async def on_tick(self, counter: int) -> bool:
        if self._engine.supervision.done():
            return True
        if self._readiness.draining and (self._is_idle() or time.monotonic() >= self._drained_by):
            return True
        return await super().on_tick(counter)

    def _is_idle(self) -> bool:
        # A request ends before a slow reader has taken the last of its answer.
        unsent = (connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        return not self._readiness.open_requests and not any(unsent)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.queue.refuse("The server shut down before the job was done. Send it again.")
        await super().shutdown(sockets)


class _PrivateServer(_Server):
    def __init__(self, settings: Settings, arena: HeadStart, descriptors: Mapping[str, int]) -> None:
        super().__init__(settings, arena.fd)
        self._head_start = arena
        self._engine.paths.root = HandedFiles(settings, descriptors)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.arena.count_as_warm(await asyncio.to_thread(self._head_start.stop))
        await super().startup(sockets)


def serve(arguments: list[str]) -> int:
    parser = settings_parser("sortyard serve", "Run the service.", Settings.model_fields)
    return run_command(vars(parser.parse_args(arguments)), lambda settings: _Server(settings).run())


def serve_privately(arena: HeadStart, descriptors: Mapping[str, int]) -> int:
    return run_command({"host": "127.0.0.1", "port": 0}, lambda found: _PrivateServer(found, arena, descriptors).run())
