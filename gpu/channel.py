"""Length-prefixed records on a socket, and a child process's end of one."""

import select
import socket
import sys
import threading
import time
from collections import deque
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

from gpu.cores import usable_cores

Incoming = TypeVar("Incoming")

# Waking from sleep takes longer than a small job. With cores to spare, an end that expects a
# message soon stays awake this long for it.
SPIN_SECONDS = 0.001 if usable_cores() > 4 else 0.0

_PREFIX = 4
_encode = msgpack.Encoder().encode


def frame(message: Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_PREFIX, "little") + body


class Unframer(Generic[Incoming]):
    def __init__(self, kinds: Any) -> None:
        self._decode = msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Incoming]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= (end := _PREFIX + int.from_bytes(buffer[:_PREFIX], "little")):
            messages.append(self._decode(buffer[_PREFIX:end]))
            del buffer[:end]
        return messages


class ParentChannel(Generic[Incoming]):
    """The sockets that the parent passed as arguments: for records, and for descriptors. Their end is the child's."""

    def __init__(self, kinds: Any) -> None:
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._files = socket.socket(fileno=int(sys.argv[2]))
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unframer = Unframer[Incoming](kinds)
        self._sending = threading.Lock()
        self._unread: deque[Incoming] = deque()

    def send(self, message: Struct) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def receive(self, spin_seconds: float = 0) -> Incoming:
        until = time.perf_counter() + spin_seconds
        while not self._unread and time.perf_counter() < until and not self._poll.poll(0):
            pass
        while not self._unread:
            self._read()
        return self._unread.popleft()

    def receive_all(self, timeout: float) -> list[Incoming]:
        """What has come, after waiting at most `timeout` seconds for anything at all."""
        if self._poll.poll(0 if self._unread else timeout * 1000):
            self._read()
        messages = list(self._unread)
        self._unread.clear()
        return messages

    def receive_files(self, count: int) -> list[int]:
        """Those that were sent before the record in hand."""
        return socket.recv_fds(self._files, 1, count)[1] if count else []

    def _read(self) -> None:
        data = self._socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the parent process is gone")
        self._unread += self._unframer.feed(data)
