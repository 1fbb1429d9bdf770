"""A NumPy array in and a fresh one out, through the client and a warm server on loopback."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

import sortyard
from benchmarks import host_peers, plain_post, small_requests
from benchmarks.report import check, heading, milliseconds, row, timed
from benchmarks.server import resident_bytes, serving
from benchmarks.watch import watching

_REPEATS, _PEER_REPEATS = 5, 2
_JSON_ITEMS = 1_000_000


def _compare(name: str, ours: host_peers.Peer, peers: Sequence[host_peers.Peer | None], keys: NDArray[Any]) -> Any:
    seconds, result = timed(partial(ours, keys), _REPEATS)
    cells = []
    for peer in peers:
        if peer is None:
            cells.append("")
            continue
        peer(keys[: 1 << 16])
        # A peer gets its best run, since it has had no full-size one to warm up.
        runs = (timed(partial(peer, keys), 1, warm_up=False) for _ in range(_PEER_REPEATS))
        theirs, expected = min(runs, key=lambda run: run[0])
        check(np.array_equal(result, expected), name)
        cells.append(f"{milliseconds(theirs)} ({theirs / seconds:.3g}x)")
    row([name, milliseconds(seconds), *cells])
    return result


def _stages(url: str, client: sortyard.Client, keys: NDArray[Any]) -> None:
    upload, dataset = timed(partial(client.upload, keys, durable=False), 1, warm_up=False)
    query = {"dataset": dataset.id, "store": "true", "durable": "false"}
    stored = httpx.post(f"{url}/v1/sort", params=query, timeout=600, trust_env=False).raise_for_status()
    download, _ = timed(partial(client.download, stored.json()["id"]), 1, warm_up=False)
    client.delete(dataset)
    client.delete(stored.json()["id"])
    spent = dict(stage.split(";dur=") for stage in stored.headers["server-timing"].split(", "))
    stages = [name for name in ("copy_in", "compute", "copy_out") if name in spent]
    heading("Where the int32 sort's time goes, ms", "upload", *stages, "download")
    row([milliseconds(upload), *(milliseconds(float(spent[name]) / 1000) for name in stages), milliseconds(download)])


def run(count: int) -> None:
    random = np.random.default_rng(0)
    integers = random.integers(-(2**31), 2**31, count, np.int32)
    with serving() as url, sortyard.Client(url) as client, watching(url, "/healthz") as probes:
        idle = resident_bytes(client.status()["worker"]["pid"])
        heading(f"End to end ({client.status()['device']['name']}), ms", "", "Sortyard", *host_peers.NAMES)
        expected = _compare(f"sort {count:,} int32", client.sort, host_peers.SORTS, integers)
        memory = (resident_bytes(client.status()["worker"]["pid"]) - idle) / (2 * integers.nbytes)
        _compare(f"sort {count // 2:,} float64", client.sort, host_peers.SORTS, random.random(count // 2))
        _compare(f"argsort {count:,} int32", client.argsort, host_peers.ARGSORTS, integers)
        _compare(f"sum {count:,} int32", client.scan, host_peers.SCANS, integers)
        few = integers[:_JSON_ITEMS]
        _compare(
            f"sort {few.size:,} int32 as JSON", lambda keys: client.sort(keys.tolist()), [np.sort, None, None], few
        )
        _stages(url, client, integers)
        plain_post.run(url, integers, expected)
        small_requests.run(url)
    heading("Meanwhile", "", "")
    row([f"/healthz p99 of {len(probes):,}, ms", milliseconds(float(np.quantile(probes, 0.99)))])
    row(["/healthz slowest, ms", milliseconds(max(probes))])
    row(["the server's memory above idle after the int32 sorts, over input + output", f"{memory:.1%}"])
