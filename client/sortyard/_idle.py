"""Connections that a bulk transfer has finished with. A new one costs about a tenth of a small table's whole call."""

import os
import selectors
import socket
import time
from collections import deque
from contextlib import suppress

# Well under the 5 s after which plain uvicorn closes one, so that none is closed just as it is used again.
_USABLE_SECONDS = 2.0
_MOST = 8


def has_ended(link: socket.socket) -> bool:
    """For a connection on which the server has nothing to say, so that all that can come is the end."""
    with selectors.DefaultSelector() as selector:
        selector.register(link, selectors.EVENT_READ)
        return bool(selector.select(0))


class IdleConnections:
    def __init__(self) -> None:
        self._kept: deque[tuple[socket.socket, float, int]] = deque()  # since when, and by which process

    def take(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                link, since, process = self._kept.pop()
                if process == os.getpid() and time.monotonic() - since < _USABLE_SECONDS and not has_ended(link):
                    return link
                link.close()
        return None

    def keep(self, link: socket.socket) -> None:
        self._kept.append((link, time.monotonic(), os.getpid()))
        self.close(but_for=_MOST)

    def close(self, but_for: int = 0) -> None:
        with suppress(IndexError):
            while len(self._kept) > but_for:
                self._kept.popleft()[0].close()

    __del__ = close
