"""1,000-item sorts beside a bare FastAPI echo of the same bytes, on kept-alive connections."""

import multiprocessing
import selectors
import socket
import statistics
import time
from urllib.parse import urlsplit

import numpy as np

from benchmarks.report import check, heading, row
from benchmarks.server import serving

_ECHO = ("uvicorn", "benchmarks.echo:app", "--no-access-log", "--no-proxy-headers", "--no-server-header")
_CLIENTS, _PROCESSES, _SECONDS = 32, 4, 2.0
_KEYS = np.random.default_rng(0).integers(-(2**31), 2**31, 1000, np.int32)


def _load(url: str, target: str, expected: bytes, connections: int, start: float) -> tuple[list[float], float]:
    """Each request's seconds, and the share of the time for which this process was busy."""
    request = f"POST {target} HTTP/1.1\r\nHost: b\r\nContent-Length: {_KEYS.nbytes}\r\n\r\n".encode() + _KEYS.tobytes()
    time.sleep(max(0, start - time.time()))
    seconds, busy_from = [], time.process_time()
    with selectors.DefaultSelector() as selector:
        for _ in range(connections):
            link = socket.create_connection(("127.0.0.1", urlsplit(url).port))
            selector.register(link, selectors.EVENT_READ, [link, time.perf_counter(), b""])
            link.sendall(request)
        end = time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            for key, _ in selector.select(1):
                link, sent, received = state = key.data
                state[2] = received = received + link.recv(1 << 16)
                if len(received.partition(b"\r\n\r\n")[2]) == len(expected):
                    seconds.append(time.perf_counter() - sent)
                    check(received.endswith(expected), target)
                    state[1:] = time.perf_counter(), b""
                    link.sendall(request)
        for key in selector.get_map().values():
            key.data[0].close()
    return seconds, (time.process_time() - busy_from) / _SECONDS


def _measure(url: str, target: str, expected: bytes) -> tuple[float, float, float]:
    latency = statistics.median(_load(url, target, expected, 1, 0)[0])
    with multiprocessing.get_context("spawn").Pool(_PROCESSES) as pool:
        loads = pool.starmap(_load, [(url, target, expected, _CLIENTS // _PROCESSES, time.time() + 1)] * _PROCESSES, 1)
    return latency, sum(len(seconds) for seconds, _ in loads) / _SECONDS, max(busy for _, busy in loads)


def run(url: str) -> None:
    ours = _measure(url, "/v1/sort?dtype=int32", np.sort(_KEYS).tobytes())
    with serving(command=_ECHO) as echo_url:
        echo = _measure(echo_url, "/echo", _KEYS.tobytes())
    heading("1,000 int32 in a request", "", "Sortyard", "FastAPI echo", "Ratio")
    row(["one client, median ms", f"{ours[0] * 1000:.3f}", f"{echo[0] * 1000:.3f}", f"{ours[0] / echo[0]:.2f}"])
    row([f"{_CLIENTS} clients, requests a second", f"{ours[1]:,.0f}", f"{echo[1]:,.0f}", f"{ours[1] / echo[1]:.0%}"])
    row(["busiest load process", f"{ours[2]:.0%}", f"{echo[2]:.0%}", ""])
