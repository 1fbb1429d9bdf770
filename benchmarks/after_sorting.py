"""Ranks, distinct values, quantiles, a window and lines, from end to end beside their peers."""

import argparse
import os
import subprocess
from collections.abc import Callable, Collection, Mapping
from filecmp import cmp
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

import sortyard
from benchmarks.report import QUANTILES, check, heading, milliseconds, row, timed
from benchmarks.server import serving
from benchmarks.tables.data import URLS, Source, connect, quoted, sync

Call = Callable[[], Any]

PARTS = ("rank", "unique", "quantile", "window", "lines")
_LINE_BYTES = 54  # about


def _compare(
    name: str, ours: Call, peers: Mapping[str, Call], same: Callable[[Any, Any], Any], shared: Call | None = None
) -> None:
    """Sortyard's time is the median of 3. Each peer runs once, since it takes seconds and gains little from warmth."""
    runs = [timed(call, 3) for call in (ours, shared) if call]
    cells = []
    for peer, call in peers.items():
        theirs, expected = timed(call, 1, warm_up=False)
        check(all(same(answer, expected) for _, answer in runs), f"{name}, by {peer}")
        cells.append(f"{peer} {milliseconds(theirs)} ({', '.join(f'{theirs / seconds:.3g}x' for seconds, _ in runs)})")
    row([name, ", ".join(milliseconds(seconds) for seconds, _ in runs), "; ".join(cells)])


def _sql(table: pa.Table, text: str) -> pa.Table:
    with connect() as database:
        database.register("t", pa.Table.from_batches(table.to_batches(1 << 20)))  # so that its threads share the scan
        return database.sql(text).to_arrow_table()


def _placed(found: pa.Table) -> Any:
    """SQL has no order of rows, so its first column says where each result belongs. That is not timed."""
    items = np.empty(len(found), np.int64)
    items[found[0].to_numpy()] = found[1].to_numpy()
    return items


def _same_column(ours: Any, theirs: Any) -> bool:
    return np.array_equal(ours, _placed(theirs) if isinstance(theirs, pa.Table) else theirs)


def _keys(count: int) -> tuple[Any, pa.Table]:
    keys = np.random.default_rng(0).integers(0, max(1, count // 8), count, np.int32)
    return keys, pa.table({"i": np.arange(count), "k": keys})


def _rank(client: sortyard.Client, local: sortyard.Client, count: int) -> None:
    keys, table = _keys(count)

    def numpy_ranks() -> Any:
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return (counts.cumsum() - counts + 1)[inverse]

    peers: dict[str, Call] = {
        "NumPy": numpy_ranks,
        "Polars": partial(pl.Series(keys).rank, "min"),
        "DuckDB": partial(_sql, table, "SELECT i, rank() OVER (ORDER BY k) FROM t"),
    }
    ours, shared = (partial(one.rank, keys, method="min") for one in (client, local))
    _compare(f"rank {count:,} int32", ours, peers, _same_column, shared)


def _unique(client: sortyard.Client, local: sortyard.Client, count: int) -> None:
    keys, table = _keys(count)
    peers: dict[str, Call] = {
        "NumPy": partial(np.unique, keys, return_counts=True),
        "Polars": lambda: pl.Series("k", keys).value_counts().sort("k").get_columns(),
        "DuckDB": lambda: _sql(table, "SELECT k, count(*) FROM t GROUP BY k ORDER BY k").columns,
    }
    ours, shared = (partial(one.unique, keys, counts=True) for one in (client, local))
    _compare("unique with counts", ours, peers, np.array_equal, shared)


def _quantile(client: sortyard.Client, local: sortyard.Client, count: int) -> None:
    table = pa.table({"f": (floats := np.random.default_rng(0).random(count, np.float32))})
    peers: dict[str, Call] = {
        "NumPy": partial(np.quantile, floats, QUANTILES),
        "Polars": lambda: (
            pl.DataFrame({"f": floats}).select(pl.col("f").quantile(QUANTILES, "linear")).item().to_list()
        ),
        "DuckDB": lambda: _sql(table, f"SELECT quantile_cont(f, {QUANTILES}) FROM t")[0][0].as_py(),
    }
    ours, shared = (partial(one.quantile, floats, q=QUANTILES) for one in (client, local))
    _compare("five quantiles of float32", ours, peers, np.allclose, shared)


def _window(client: sortyard.Client, rows: int) -> None:
    rng = np.random.default_rng(1)
    users, amounts = rng.integers(0, max(1, rows // 50), rows, np.int32), rng.integers(-99, 100, rows)
    table = pa.table({"user": users, "time": rng.permutation(rows), "amount": amounts})
    window = "sum(amount) OVER (PARTITION BY user ORDER BY time ROWS UNBOUNDED PRECEDING)"
    sums = pl.col("amount").cum_sum().over("user", order_by="time")
    peers: dict[str, Call] = {
        "Polars": lambda: pl.DataFrame(table).select(sums).to_series(),
        "DuckDB": partial(
            _sql, table.append_column("i", pa.array(np.arange(rows))), f"SELECT i, {window}::BIGINT FROM t"
        ),
    }
    ours = partial(client.scan, table, column="amount", group_by="user", by="time")
    name = f"running sum by group in time order, {rows:,} rows"
    _compare(name, ours, peers, lambda found, theirs: _same_column(found["amount_sum"], theirs))


def _lines(client: sortyard.Client, folder: Path, size: int) -> None:
    source, target, theirs = folder / "log.txt", folder / "sorted.txt", folder / "theirs.txt"
    urls = Source("urls", URLS, max(1, size // _LINE_BYTES), "csv").database()
    urls.execute(f"COPY (SELECT url FROM cells) TO {quoted(source)} (HEADER false, QUOTE '')")
    sync(source)
    sort = f"sort --parallel={os.cpu_count()} -S 40%"

    def shell(command: str) -> bytes:
        return subprocess.check_output(command, shell=True, cwd=folder, env=os.environ | {"LC_ALL": "C"})

    ours = partial(client.sort, path=source.name, out_path=target.name, lines=True, overwrite=True)
    peers: dict[str, Call] = {
        "GNU sort": partial(shell, f"{sort} -o {theirs.name} {source.name} && sync {theirs.name}")
    }
    _compare(
        f"sort {source.stat().st_size:,} bytes of lines", ours, peers, lambda *_: cmp(target, theirs, shallow=False)
    )

    def by_duckdb() -> bytes:
        lines = (
            f"read_csv({quoted(source)}, columns = {{'line': 'VARCHAR'}}, header = false, delim = '\\t', quote = '')"
        )
        top = connect().sql(f"SELECT count(*) n, line FROM {lines} GROUP BY line ORDER BY n DESC, line LIMIT 100")
        return "".join(f"{count}\t{line}\n" for count, line in top.fetchall()).encode()

    peers = {"GNU": partial(shell, f"{sort} {source.name} | uniq -c | sort -snr | head -100"), "DuckDB": by_duckdb}
    ours = partial(client.unique, path=source.name, lines=True, top=100)
    _compare("the 100 most frequent lines", ours, peers, lambda found, expected: found.split() == expected.split())


def run(count: int, only: Collection[str] = PARTS) -> None:
    with (
        TemporaryDirectory() as folder,
        serving("--data-root", folder, "--socket", f"{folder}/api.sock") as url,
        sortyard.Client(url) as client,
        sortyard.Client(f"unix://{folder}/api.sock") as local,
    ):
        name = client.status()["device"]["name"]
        heading(f"After sorting ({name}), ms", "", "Sortyard by the port, and by the socket", "Peers")
        parts = [
            *(partial(part, client, local, count >> 1) for part in (_rank, _unique, _quantile)),
            partial(_window, client, 50_000_000 * count >> 28),
            partial(_lines, client, Path(folder), count << 2),
        ]
        for name, part in zip(PARTS, parts, strict=True):
            if name in only:
                part()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.after_sorting", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--log2-items", type=int, default=28, help="scales every size")
    arguments = parser.parse_args()
    run(1 << arguments.log2_items, arguments.only)
