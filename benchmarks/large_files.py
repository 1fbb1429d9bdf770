"""Files far larger than the host budget, from `path` to `out_path`. Needs three times the larger one's disk space."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import sortyard
from benchmarks.large_data import copy_to_host, library, scrambled, slices
from benchmarks.report import check, heading, row
from benchmarks.server import resident_bytes, serving

_MIB = 1 << 20
_BUDGET = 400 * _MIB


def _digest(keys: Any) -> int:
    """Its sum over slices is the same in any order of the same keys, and almost surely not for others."""
    return int(scrambled(keys).sum())


def _write(path: Path, count: int) -> int:
    digest, buffer = 0, np.empty(next(slices(count))[1], np.uint64)
    with path.open("wb") as file:
        for start, stop in slices(count):
            keys = scrambled(library().arange(start, stop))
            digest += _digest(keys)
            copy_to_host(buffer[: keys.size], keys)
            file.write(buffer[: keys.size].data)
        file.flush()
        os.fsync(file.fileno())
    return digest % 2**64


def _check(path: Path, count: int, expected_digest: int) -> None:
    digest, last, buffer = 0, -1, np.empty(next(slices(count))[1], np.uint64)
    check(path.stat().st_size == 8 * count, "the file's size")
    with path.open("rb") as file:
        for start, stop in slices(count):
            file.readinto(buffer[: stop - start].data)
            keys = library().asarray(buffer[: stop - start])
            check(int(keys[0]) > last and (keys[1:] > keys[:-1]).all(), "the file's order")
            digest, last = digest + _digest(keys), int(keys[-1])
    check(digest % 2**64 == expected_digest, "the file's keys")


def _measure(count: int) -> tuple[float, int]:
    with TemporaryDirectory() as folder:
        digest = _write(Path(folder, "in.raw"), count)
        flags = ("--host-memory-limit", str(_BUDGET), "--data-root", folder)
        with serving(*flags) as url, sortyard.Client(url) as client, ThreadPoolExecutor(1) as pool:
            worker = client.status()["worker"]["pid"]
            idle = peak = resident_bytes(worker)
            started = time.perf_counter()
            job = pool.submit(client.sort, path="in.raw", out_path="out.raw", dtype="uint64", spill=True)
            while not job.done():
                peak = max(peak, resident_bytes(worker))
                time.sleep(0.01)
            seconds = time.perf_counter() - started
            job.result()
        _check(Path(folder, "out.raw"), count, digest)
    return seconds, peak - idle


def run(size: int) -> None:
    heading(
        f"Files of uint64, host budget {_BUDGET // _MIB} MiB",
        "GiB",
        "seconds",
        "over the first",
        "resident MiB above idle",
    )
    first = None
    for part in (size // 10, size):
        seconds, resident = _measure(part // 8)
        first = first or seconds
        row([f"{part / 2**30:.3g}", f"{seconds:.2f}", f"{seconds / first:.1f}x", f"{resident / _MIB:.0f}"])
