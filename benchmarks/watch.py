"""Polls a route from a process of its own, so that the benchmark's GIL is not what is timed."""

import http.client
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from urllib.parse import urlsplit


def _poll(url: str, target: str, body: bytes, expected: bytes | None, interval: float, pipe: Connection) -> None:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    seconds: list[float] = []
    pipe.send(None)
    while not pipe.poll(max(0, interval - sum(seconds[-1:]))):
        started = time.perf_counter()
        connection.request("POST" if body else "GET", target.format(number=len(seconds)), body or None)
        response = connection.getresponse()
        is_right = expected in (None, response.read()) and response.status == 200
        seconds.append(time.perf_counter() - started if is_right else float("inf"))
    pipe.send(seconds)


@contextmanager
def watching(
    url: str, target: str, body: bytes = b"", expected: bytes | None = None, interval: float = 0.005
) -> Iterator[list[float]]:
    """The list holds each answer's seconds once the block ends. `{number}` in `target` counts up."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_poll, args=(url, target, body, expected, interval, theirs), daemon=True
    )
    process.start()
    ours.recv()
    seconds: list[float] = []
    try:
        yield seconds
    finally:
        ours.send(None)
        seconds += ours.recv()
        process.join()
