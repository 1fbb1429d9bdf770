"""Jobs far larger than their device budget."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sortyard
from benchmarks import host_peers
from benchmarks.large_data import PairCheck, copy_to_host, library, scrambled, slices
from benchmarks.report import check, heading, row, timed
from benchmarks.server import serving
from sortyard._wire import RAW, Payload

_GIB = 1 << 30
_SAMPLES = 100_003
PAIR_OPTIONS: dict[str, Any] = {"dtype": "uint64", "value_dtype": "uint64", "spill": True}


def stream(count: int) -> None:
    step = count // _SAMPLES
    query: dict[str, Any] = {"generate": "iota", "dtype": "uint64", "shape": count, "overflow": "wrap"}
    with serving() as url, sortyard.Client(url) as client:
        seconds, sums = timed(partial(client.scan, slice=f"::-{step}", **query), 1, warm_up=False)
        status = client.status()
    check(sums.tolist() == [n * (n + 1) // 2 % 2**64 for n in range(count)[::-step]], "the sums")
    heading(
        f"Sum of {count:,} generated items ({status['device']['name']})", "seconds", "device MiB", "host MiB", "checked"
    )
    row(
        [
            f"{seconds:.1f}",
            *(f"{usage['peak_bytes'] / 2**20:,.1f}" for usage in status["memory"].values()),
            f"{sums.size:,} sums",
        ]
    )


def check_pairs(result: Any, count: int, who: str) -> None:
    """Each value is its key's position in the input."""
    order = PairCheck(count)
    for start, stop in slices(len(result[0])):
        some_keys, positions = (library().asarray(np.asarray(column[start:stop])) for column in result)
        check((scrambled(positions) == some_keys).all(), who)
        order.add(some_keys, positions)
    check(order.passed(), who)


def random_pairs(count: int) -> NDArray[Any]:
    data = np.empty((2, count), np.uint64)
    for start, stop in slices(count):
        positions = library().arange(start, stop, dtype="u8")
        copy_to_host(data[0, start:stop], scrambled(positions))
        copy_to_host(data[1, start:stop], positions)
    return data


def body_of(pairs: NDArray[Any]) -> Any:
    return Payload([pairs.reshape(-1).view(np.uint8).data], RAW, {"shape": pairs.shape[1]})


def small_card(pairs: int) -> tuple[str, str]:
    return "--device-memory-limit", str(2 * _GIB * pairs // 10**9)


def _ours(data: NDArray[Any], *flags: str) -> tuple[float, float, str]:
    """The first request also takes the server's pages from the system, and pins them."""
    with serving(*flags) as url, sortyard.Client(url) as client:
        sort = partial(client.sort, body_of(data), **PAIR_OPTIONS)
        first = timed(sort, 1, warm_up=False)[0]
        seconds, result = timed(sort, 1, warm_up=False)
        peak = client.status()["memory"]["device"]["peak_bytes"]
    check_pairs(result, data.shape[1], "Sortyard")
    return first, seconds, f"{peak / _GIB:.2f}"


def pairs(count: int) -> None:
    data = random_pairs(count)
    heading(f"{count:,} pairs of uint64, end to end", "", "seconds", "over spilled", "first request", "device GiB")
    first, spilled, peak = _ours(data, *small_card(count))
    row(["Sortyard, spilled", f"{spilled:.2f}", "", f"{first:.1f}", peak])
    first, whole, peak = _ours(data)
    row(["Sortyard, whole card", f"{whole:.2f}", f"{whole / spilled:.2f}x", f"{first:.1f}", peak])
    for name, peer in host_peers.PAIR_SORTS.items():
        if peer:
            peer(data[:, : 1 << 16])
            seconds, result = timed(partial(peer, data), 1, warm_up=False)
            row([name, f"{seconds:.2f}", f"{seconds / spilled:.2f}x", "", ""])
            check_pairs(result, count, name)
            del result
