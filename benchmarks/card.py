"""Sortyard beside CUB, CuPy and PyTorch, with the data already on the card."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cupy as cp
import numpy as np
import torch

from benchmarks import peers
from benchmarks.report import check, heading, milliseconds, row
from benchmarks.resident import Worker
from gpu.tasks import Scan, Sort, SortKey
from service.settings import Settings

_REPEATS = 5
_KEY_TYPES = ["int32", "float32", "int64", "float64"]


def random_keys(dtype: str, count: int) -> Any:
    random = cp.random.default_rng(0)
    if dtype.startswith("float"):
        return random.standard_normal(count, dtype)
    return random.integers(0, 2**32, count * np.dtype(dtype).itemsize // 4, dtype=cp.uint32).view(dtype)


def _compile_cub() -> None:
    """Each specialisation takes seconds, so all are built at once."""
    builds: list[Callable[[], Any]] = [
        partial(peers.cub_sort, cp.zeros(8, dtype), 1, indices) for dtype in _KEY_TYPES for indices in (False, True)
    ]
    builds += [partial(peers.cub_sum, cp.zeros(8, dtype), 1) for dtype in ("int64", "float64")]
    with ThreadPoolExecutor(len(builds)) as pool:
        list(pool.map(lambda build: build(), builds))


def _compare(name: str, ours: tuple[float, list[Any]], others: list[peers.Timing], tolerance: float = 0) -> None:
    seconds, [result] = ours
    for _, theirs in others:
        check((abs(result - theirs) <= tolerance).all() if tolerance else (result == theirs).all(), name)
    row([name, milliseconds(seconds), *(milliseconds(spent) for spent, _ in others)])


def run(count: int) -> None:
    worker = Worker(16 * count, Settings().cache_dir)
    _compile_cub()
    heading(f"On the card ({worker.device.name}), {count:,} items, ms", "", "Sortyard", "CUB", "CuPy", "PyTorch")
    for dtype in _KEY_TYPES:
        keys = random_keys(dtype, count)
        flat: dict[str, Any] = {"columns": (keys.dtype.str,), "shape": (count,)}
        others = [
            peers.cub_sort(keys, _REPEATS),
            peers.on_card(partial(cp.sort, keys), _REPEATS),
            peers.with_torch(lambda x: torch.sort(x).values, keys, _REPEATS),
        ]
        task = Sort(keys=(SortKey(0),), returned=(0,), **flat)
        _compare(f"sort {dtype}", worker.time(task, [keys], _REPEATS), others)
        others = [
            peers.cub_sort(keys, _REPEATS, indices=True),
            peers.on_card(partial(cp.argsort, keys), _REPEATS),
            peers.with_torch(lambda x: torch.sort(x, stable=True).indices, keys, _REPEATS),
        ]
        task = Sort(keys=(SortKey(0),), returned=(), indices=True, **flat)
        _compare(f"argsort {dtype}", worker.time(task, [keys], _REPEATS), others)
        if keys.itemsize == 8:
            others = [
                peers.cub_sum(keys, _REPEATS),
                peers.on_card(partial(cp.cumsum, keys), _REPEATS),
                peers.with_torch(lambda x: torch.cumsum(x, 0), keys, _REPEATS),
            ]
            scan = Scan(op="sum", out_dtype=keys.dtype.str, wrap=True, **flat)
            _compare(f"sum {dtype}", worker.time(scan, [keys], _REPEATS), others, 1e-7 * (dtype == "float64"))
