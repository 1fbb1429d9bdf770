"""Distinct values, ranks, quantiles and searches beside CuPy and PyTorch, with the data already on the card."""

from collections.abc import Callable, Mapping
from typing import Any

import cupy as cp
import torch

from benchmarks.card_data import random_keys
from benchmarks.on_card import Timing, Worker, on_card
from benchmarks.report import QUANTILES, check, heading, milliseconds, row
from service.core.settings import Settings
from service.formats.schema import array_schema
from service.operations.options import JobOptions, parse_query
from service.operations.registry import operation_named, operation_of
from service.operations.second_input import SecondInput, TwoInputOptions


def _ours(worker: Worker, route: str, *arrays: Any) -> Timing:
    """The whole program that the server would run for this route and query."""
    name, _, query = route.partition("?")
    options: JobOptions = parse_query(operation_named(name).options, query.encode())
    data, *second = (array_schema(array.dtype.str, array.shape) for array in arrays)
    if isinstance(options, TwoInputOptions):
        options = options.with_second(SecondInput(second[0], False))
    return worker.time_program(operation_of(options).plan_array(options, data, True)[0], *arrays)


def _report(name: str, seconds: float, others: Mapping[str, float]) -> None:
    cells = (f"{peer} {milliseconds(theirs)} ({theirs / seconds:.2f}x)" for peer, theirs in others.items())
    row([name, milliseconds(seconds), "; ".join(cells)])


def _beside(name: str, ours: Timing, peers: Mapping[str, Callable[[], Any]]) -> None:
    others = {}
    for peer, work in peers.items():
        others[peer], expected = on_card(work)
        check(cp.array_equal(ours[1], expected), f"{name}, by {peer}")
    _report(name, ours[0], others)


def _tensor(items: Any) -> Any:
    return torch.as_tensor(items, device="cuda")


def _runs(worker: Worker, keys: Any, kind: str) -> None:
    peers = {
        "CuPy": lambda: cp.unique(keys, return_counts=True)[1],
        "PyTorch": lambda: torch.unique(_tensor(keys), return_counts=True)[1],
    }
    _beside(f"unique with counts, {kind}", _ours(worker, "unique?counts=true", keys), peers)
    seconds, ranks = _ours(worker, "rank", keys)
    ordered = cp.sort(keys)
    check((2 * ranks == cp.searchsorted(ordered, keys) + cp.searchsorted(ordered, keys, "right") + 1).all(), "rank")
    _report(f"rank, {kind}", seconds, {"our argsort": _ours(worker, "sort?output=indices", keys)[0]})


def run(count: int) -> None:
    worker = Worker(24 * count, Settings().cache_dir)
    heading(f"After sorting {count:,} items ({worker.device.name}), ms", "", "Sortyard", "Beside")
    keys, floats = random_keys("int32", count), random_keys("float32", count)
    _runs(worker, keys, "random int32")
    _runs(worker, keys % (count // 8), "int32 with 8 of each")

    seconds, found = _ours(worker, "quantile?" + "&".join(f"q={q}" for q in QUANTILES), floats)
    check(cp.allclose(found, cp.quantile(floats, cp.array(QUANTILES))), "quantiles")
    _report("five quantiles of float32", seconds, {"our sort": _ours(worker, "sort", floats)[0]})

    needles, items = random_keys("int32", count // 4, seed=1), cp.sort(keys)
    peers = {
        "CuPy": lambda: cp.searchsorted(items, needles),
        "PyTorch": lambda: torch.searchsorted(_tensor(items), _tensor(needles)),
    }
    _beside(f"search for {needles.size:,} int32", _ours(worker, "search?sorted=items", needles, items), peers)
