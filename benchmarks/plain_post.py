"""One POST on one connection, beside a bare socket between two processes."""

import multiprocessing
import re
import socket
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from benchmarks.report import check, heading, row

_REPEATS = 3


def _receive(link: socket.socket, target: NDArray[Any]) -> None:
    check(link.recv_into(target.data.cast("B"), 0, socket.MSG_WAITALL) == target.nbytes, "a transfer's length")


def _mirror(listener: socket.socket, size: int) -> None:
    buffer = np.ones(size, np.uint8)
    for _ in range(_REPEATS):
        with listener.accept()[0] as link:
            _receive(link, buffer)
            link.sendall(b"\r\n\r\n")
            link.sendall(buffer.data)


def _exchange(port: int | None, head: bytes, keys: NDArray[Any], result: NDArray[Any]) -> tuple[float, float]:
    """Seconds up and down. The server's own time between the two, which it reports, is taken out."""
    with socket.create_connection(("127.0.0.1", port)) as link:
        started = time.perf_counter()
        link.sendall(head)
        link.sendall(keys.data)
        answer = b""
        while not answer.endswith(b"\r\n\r\n"):
            answer += link.recv(1)
        turned = time.perf_counter()
        _receive(link, result)
        stages = re.findall(rb"(\w+);dur=([\d.]+)", answer)
        working = sum(float(spent) for stage, spent in stages if stage != b"receive") / 1000
        return turned - started - working, time.perf_counter() - turned


def run(url: str, keys: NDArray[Any], expected: NDArray[Any]) -> None:
    result = np.ones_like(keys)
    head = f"POST /v1/sort?dtype={keys.dtype} HTTP/1.1\r\nHost: b\r\nContent-Length: {keys.nbytes}\r\n\r\n".encode()
    ours = [_exchange(urlsplit(url).port, head, keys, result) for _ in range(_REPEATS)]
    check(np.array_equal(result, expected), "a plain POST")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        mirror = multiprocessing.get_context("spawn").Process(target=_mirror, args=(listener, keys.nbytes))
        mirror.start()
        raw = [_exchange(listener.getsockname()[1], b"", keys, result) for _ in range(_REPEATS)]
        mirror.join()
    heading(f"One plain POST of {keys.nbytes >> 20:,} MiB, GB/s", "", "Sortyard", "Bare socket", "Ratio")
    for position, direction in enumerate(["up", "down"]):
        rates = [keys.nbytes / statistics.median(run[position] for run in runs) / 1e9 for runs in (ours, raw)]
        row([direction, f"{rates[0]:.2f}", f"{rates[1]:.2f}", f"{rates[0] / rates[1]:.0%}"])
