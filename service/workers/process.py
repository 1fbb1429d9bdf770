"""A child process, and the API process's end of its channel."""

import asyncio
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec import Struct

from gpu.channel import Unframer, frame
from gpu.memory.host import HostMemory
from service.workers.launch import launch


class Child(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self, process: subprocess.Popen[bytes], files: socket.socket, kinds: Any, on_message: Callable[[Any], Any]
    ) -> None:
        self._process = process
        self._files = files
        self._unframer = Unframer[Any](kinds)
        self._on_message = on_message
        self._host = HostMemory()
        self._oom_kills = self._host.oom_kills()
        self._killed_by_us = False
        self._reply: asyncio.Future[Any] | None = None
        self.pid = process.pid
        self.ending = False
        self.killed_for_memory = False
        self.crashed = False
        self.signalled = False
        # Resolves, to the cause in words, once the process can no longer touch the arena.
        self.exited: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @classmethod
    async def spawn(
        cls, module: str, arena_fd: int | None, kinds: Any, on_message: Callable[[Any], Any], **defaults: str
    ) -> "Child":
        process, ours, our_files = launch(module, arena_fd, **defaults)  # vfork returns at once; the loop's spawn forks
        child = cls(process, our_files, kinds, on_message)
        await asyncio.get_running_loop().create_unix_connection(lambda: child, sock=ours)
        return child

    def send(self, message: Struct, files: Sequence[int] = ()) -> None:
        if self._transport.is_closing():
            return
        if files:
            try:
                socket.send_fds(self._files, [b"f"], files)  # only a few are ever unread, so this does not wait
            except OSError:
                self.kill()
                return
        self._transport.write(frame(message))

    async def ask(self, message: Struct, files: Sequence[int] = (), spin_seconds: float = 0) -> Any:
        """The next message that `on_message` returns, or None if the process dies first."""
        reply = self._reply = asyncio.get_running_loop().create_future()
        self.send(message, files)
        until = time.perf_counter() + spin_seconds
        while not reply.done() and time.perf_counter() < until:  # noqa: ASYNC110
            await asyncio.sleep(0)
        if not reply.done():
            await asyncio.wait([reply, self.exited], return_when=asyncio.FIRST_COMPLETED)
        return reply.result() if reply.done() else None

    def kill(self) -> None:
        if not self.ending:
            self.ending = self._killed_by_us = True
            self._process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if (reply := self._on_message(message)) is not None and self._reply and not self._reply.done():
                self._reply.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ending = True
        self._files.close()
        self._process.kill()
        self._reap()

    def _reap(self) -> None:
        code = self._process.poll()
        if code is None:
            self.exited.get_loop().call_later(0.005, self._reap)
            return
        from_outside = code == -signal.SIGKILL and not self._killed_by_us
        self.killed_for_memory = from_outside and self._host.oom_kills() > self._oom_kills
        self.signalled = code < 0
        self.crashed = -code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
        if self.killed_for_memory:
            self.exited.set_result("the kernel killed it for memory")
        elif code < 0:
            self.exited.set_result(f"it was ended by signal {-code} ({signal.strsignal(-code)})")
        else:
            self.exited.set_result(f"it exited with status {code}")
