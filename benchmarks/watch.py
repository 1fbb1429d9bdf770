"""Polls a route from a process of its own, so that the benchmark's GIL is not what is timed."""

import http.client
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

_INTERVAL_SECONDS = 0.005


def _poll(url: str, target: str, pipe: Connection) -> None:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    seconds: list[float] = []
    pipe.send(None)
    while not pipe.poll(_INTERVAL_SECONDS):
        started = time.perf_counter()
        connection.request("GET", target.format(number=len(seconds)))
        response = connection.getresponse()
        response.read()
        seconds.append(time.perf_counter() - started if response.status == 200 else float("inf"))
    pipe.send(seconds)


@contextmanager
def watching(url: str, target: str) -> Iterator[list[float]]:
    """The list holds each answer's seconds once the block ends. `{number}` in `target` counts up."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_poll, args=(url, target, theirs), daemon=True)
    process.start()
    ours.recv()
    seconds: list[float] = []
    try:
        yield seconds
    finally:
        ours.send(None)
        seconds += ours.recv()
        process.join()
