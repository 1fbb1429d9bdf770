"""CUB, CuPy and PyTorch on data that is on the card. CUB's buffers and scratch are made beforehand."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import cuda.compute as cub
import cupy as cp
import torch

Timing = tuple[float, Any]


def on_card(work: Callable[[], Any], repeats: int, prepare: Callable[[], Any] = tuple) -> Timing:
    seconds, result = [], None
    for _ in range(repeats + 1):
        del result
        prepare()
        cp.cuda.runtime.deviceSynchronize()
        started = time.perf_counter()
        result = work()
        cp.cuda.runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]), cp.asarray(result)


def with_torch(work: Callable[[Any], Any], keys: Any, repeats: int) -> Timing:
    tensor = torch.as_tensor(keys, device="cuda")
    return on_card(lambda: work(tensor), repeats)


def cub_sort(keys: Any, repeats: int, indices: bool = False) -> Timing:
    """With double buffers, its fastest form. Positions are 32-bit, and numbered beforehand."""
    key_buffers = cub.DoubleBuffer(cp.empty_like(keys), cp.empty_like(keys))
    positions = cub.DoubleBuffer(*cp.empty((2, keys.size), "u4")) if indices else None
    arrays = {"d_in_keys": key_buffers, "d_out_keys": None, "d_in_values": positions, "d_out_values": None}
    sorter = cub.make_radix_sort(**arrays, order=cub.SortOrder.ASCENDING)
    scratch = cp.empty(sorter(temp_storage=None, num_items=keys.size, **arrays), "u1")

    def prepare() -> None:
        key_buffers.selector = 0
        key_buffers.current()[...] = keys
        if positions is not None:
            positions.selector = 0
            positions.current()[...] = cp.arange(keys.size, dtype="u4")

    def work() -> Any:
        sorter(temp_storage=scratch, num_items=keys.size, **arrays)
        return (key_buffers if positions is None else positions).current()

    return on_card(work, repeats, prepare)


def cub_sum(items: Any, repeats: int) -> Timing:
    arrays = {"d_in": items, "d_out": cp.empty_like(items), "op": cub.OpKind.PLUS, "init_value": None}
    scanner = cub.make_inclusive_scan(**arrays)
    scratch = cp.empty(scanner(temp_storage=None, num_items=items.size, **arrays), "u1")

    def work() -> Any:
        scanner(temp_storage=scratch, num_items=items.size, **arrays)
        return arrays["d_out"]

    return on_card(work, repeats)
