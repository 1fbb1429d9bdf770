"""How well callers share the card: shared memory, stored datasets, long jobs, crowds, and a server's first job."""

import argparse
import http.client
import io
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

import sortyard
from benchmarks import small_requests, spilling
from benchmarks.report import QUANTILES, check, heading, milliseconds, row, timed
from benchmarks.server import serving
from benchmarks.tables.data import ORDERS, Source
from benchmarks.watch import watching

_SMALL_EVERY_SECONDS = 0.05
_CALLERS, _CROWD_ROWS = 100, 290_000  # 30 MB of CSV


def _keys(count: int) -> NDArray[np.int32]:
    return np.random.default_rng(0).integers(-(2**31), 2**31, count, np.int32)


def _post(
    url: str, target: str, body: bytes = b"", link: http.client.HTTPConnection | None = None
) -> tuple[int, bytes]:
    """With no retry."""
    connection = link or http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)
    connection.request("POST", target, body)
    response = connection.getresponse()
    answer = response.status, response.read()
    if not link:
        connection.close()
    return answer


def shared_memory(count: int) -> None:
    keys = _keys(count)
    theirs, expected = timed(partial(np.sort, keys), 1, warm_up=False)
    with (
        TemporaryDirectory() as folder,
        serving("--socket", f"{folder}/api.sock") as url,
        sortyard.Client(url) as by_port,
        sortyard.Client(f"unix://{folder}/api.sock") as client,
    ):
        heading(f"Sort of {count:,} int32 ({client.status()['device']['name']})", "", "ms", "numpy.sort over it")

        def report(name: str, seconds: float, result: NDArray[Any]) -> None:
            check(np.array_equal(result, expected), name)
            row([name, milliseconds(seconds), f"{theirs / seconds:.1f}x"])

        for name in ("the server's first job", "its second"):
            report(f"by the port, {name}", *timed(partial(by_port.sort, keys), 1, warm_up=False))
        report("by the socket, fresh array out", *timed(partial(client.sort, keys), 5))
        items, out = client.empty(count, keys.dtype), client.empty(count, keys.dtype)
        items[:] = keys
        report("by the socket, client.empty in and out", *timed(partial(client.sort, items, out=out), 5))


def datasets(count: int) -> None:
    items = np.random.default_rng(0).random(count, np.float32)
    ordered = np.sort(items)
    questions = {
        "top 1,000": ("sort?order=desc&limit=1000", ordered[::-1][:1000]),
        "five quantiles": (
            "quantile?" + "&".join(f"q={q}" for q in QUANTILES),
            np.quantile(ordered, np.array(QUANTILES)),
        ),
    }
    with serving() as url, sortyard.Client(url) as client:
        heading(f"A stored dataset of {count:,} float32, through HTTP, ms", "", "first", "later")
        link = http.client.HTTPConnection(urlsplit(url).netloc)
        for durable in (False, True):
            id = client.upload(items, durable=durable).id
            for name, (target, expected) in questions.items():
                ask = partial(_post, url, f"/v1/{target}&dataset={id}", link=link)
                first, (later, (_, answer)) = timed(ask, 1, warm_up=False)[0], timed(ask, 21)
                check(np.array_equal(np.load(io.BytesIO(answer)), expected), name)
                row([f"{name}, {'durable' if durable else 'in memory'}", milliseconds(first), milliseconds(later)])
            client.delete(id)
        link.close()


def _beside_small_requests(name: str, url: str, job: Callable[[], Any]) -> Any:
    alone = timed(job, 1, warm_up=False)[0]
    with watching(url, "/v1/sort", b"[3,1,2]", b"[1,2,3]", _SMALL_EVERY_SECONDS) as small:
        beside, result = timed(job, 1, warm_up=False)
    waits = [milliseconds(float(np.quantile(small, q))) for q in (0.5, 0.99)]
    row([name, f"{alone:.2f}", f"{beside:.2f} ({beside / alone - 1:+.1%})", f"{len(small):,}", *waits])
    return result


def long_jobs(count: int) -> None:
    heading("Long jobs", "", "alone, s", "beside small requests, s", "small requests", "their median, ms", "p99, ms")
    with serving() as url, sortyard.Client(url) as client:
        scan = partial(client.scan, generate="ones", dtype="uint64", slice="-1:")
        scan(shape=count << 4)
        total = _beside_small_requests(f"scan of {count << 12:,}", url, partial(scan, shape=count << 12))
        check(total.tolist() == [count << 12], "the long scan")

    pairs = 10**9 * count >> 28
    body, options = spilling.body_of(spilling.random_pairs(pairs)), spilling.PAIR_OPTIONS
    with serving(*spilling.small_card(pairs)) as url, sortyard.Client(url) as client:
        first, second = (timed(partial(client.sort, body, **options), 1, warm_up=False)[0] for _ in range(2))
        id, answers = client.upload(body, durable=False).id, list[sortyard.Dataset]()

        def sort() -> None:
            if answers:
                client.delete(answers.pop())
            answers.append(client.sort(dataset=id, store=True, durable=False, **options))

        _beside_small_requests(f"spilled sort of {body.size:,} bytes", url, sort)
        spilling.check_pairs(client.download(answers[0]), pairs, "the spilled sort")
    print(
        f"\nFrom end to end, that sort takes {first:.2f} s as a server's first job, and {second:.2f} s as its second."
    )


def crowd(count: int) -> None:
    with TemporaryDirectory() as folder:
        body = Source("orders", ORDERS, max(1, _CROWD_ROWS * count >> 28), "csv").file(Path(folder)).read_bytes()
    head, *lines = body.splitlines(keepends=True)
    at = head.rstrip().split(b",").index(b"price")
    expected = b"".join([head, *sorted(lines, key=lambda line: float(line.split(b",")[at]))])
    with serving("--host-memory-limit", "1GiB") as url, ThreadPoolExecutor(_CALLERS) as pool:

        def call(_: int) -> int:
            status, answer = _post(url, "/v1/sort?by=price", body)
            check(status != 200 or answer == expected, "a caller's table")
            return status

        alone = timed(partial(call, 0), 1)[0]
        seconds, statuses = timed(lambda: Counter(pool.map(call, range(_CALLERS))), 1, warm_up=False)
    heading(f"{_CALLERS} callers with {len(body):,} bytes of CSV each, in 1 GiB", "succeeded", "all, s", "one alone, s")
    row([f"{statuses[200]}", f"{seconds:.1f}", f"{alone:.2f}"])


def small(count: int) -> None:
    with serving() as url:
        small_requests.run(url)


PARTS = {part.__name__.replace("_", "-"): part for part in (shared_memory, datasets, long_jobs, crowd, small)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--log2-items", type=int, default=28, help="scales every size")
    arguments = parser.parse_args()
    for name in arguments.only:
        PARTS[name](1 << arguments.log2_items)


if __name__ == "__main__":
    main()
