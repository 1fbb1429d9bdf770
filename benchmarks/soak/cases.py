"""Requests, each with its right answer, worked out here with NumPy."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv, parquet

Array = NDArray[Any]
Columns = dict[str, Array]  # an array is one column with no name

_MOST_ITEMS = {"npy": 400_000, "raw": 400_000, "json": 20_000, "csv": 20_000, "arrow": 100_000, "parquet": 100_000}
_TEXT = ("json", "csv")
_MEDIA_TYPES = {
    "npy": "application/x-npy",
    "raw": "application/octet-stream",
    "json": "application/json",
    "csv": "text/csv",
    "arrow": "application/vnd.apache.arrow.file",
    "parquet": "application/vnd.apache.parquet",
}
_TABLE_READERS: dict[str, Callable[[Any], Any]] = {
    "csv": csv.read_csv,
    "arrow": lambda file: pa.ipc.open_file(file).read_all(),
    "parquet": lambda file: parquet.ParquetFile(file).read(),
}
LARGE_OPTIONS = {"dtype": "int64", "output": "indices"}


@dataclass(frozen=True)
class Case:
    route: str
    options: dict[str, str]
    format: str
    body: bytes
    expected: Columns | None  # None if it is too large

    def __str__(self) -> str:
        return f"{self.route} of {len(self.body):,} bytes of {self.format} with {self.options}"

    @property
    def headers(self) -> dict[str, str]:
        return {"content-type": _MEDIA_TYPES[self.format]} if self.body else {}

    def on_dataset(self, id: str) -> "Case":
        return replace(self, options=self.options | {"dataset": id}, body=b"")

    def is_answered_by(self, answer: bytes) -> bool:
        if self.expected is None:
            return False
        if self.format == "raw":
            return answer == self.expected[""].tobytes()
        try:
            found = _decode(self.format, answer)
        except (ValueError, OSError, EOFError):
            return False
        is_typed = self.format not in _TEXT
        return list(found) == list(self.expected) and all(
            np.array_equal(found[name], column) and (found[name].dtype == column.dtype or not is_typed)
            for name, column in self.expected.items()
        )


def fitting(random: np.random.Generator) -> Case:
    """Fresh data each time, so that one caller's answer cannot pass for another's."""
    format = str(random.choice(list(_MOST_ITEMS), p=[0.3, 0.25, 0.15, 0.1, 0.1, 0.1]))
    count = int(_MOST_ITEMS[format] ** random.uniform(0.1, 1))
    narrow = [] if format in _TEXT else ["int32", "uint16", "float32"]
    dtype = np.dtype(random.choice(["int64", "float64", *narrow]))
    # Sums of quarters are exact in any order.
    whole = random.integers(0 if dtype.kind == "u" else -50_000, 50_000, count)
    keys = (whole / 4 if dtype.kind == "f" else whole).astype(dtype)
    data = {"k": keys, "v": np.arange(count)} if format in _TABLE_READERS else {"": keys}
    route = str(random.choice(list(_ANSWERS), p=[0.4, 0.25, 0.15, 0.1, 0.1]))
    options, expected = _ANSWERS[route](random, data, keys)
    if format == "raw":
        options["dtype"] = dtype.name
    if random.random() < 0.1:
        options["spill"] = "true"
    return Case(route, options, format, _encode(format, data), expected)


def beyond_the_device(random: np.random.Generator, count: int) -> tuple[Case, list[Case]]:
    """A sort of `count` items that succeeds in pieces, and jobs that must be refused."""
    keys = random.integers(0, count, count)
    refused = Case("sort", LARGE_OPTIONS, "raw", keys.tobytes(), None)
    spilled = replace(refused, options=LARGE_OPTIONS | {"spill": "true"}, expected={"": keys.argsort(kind="stable")})
    as_npy = Case("sort", {"output": "indices"}, "npy", _encode("npy", {"": keys}), None)
    generated = {"generate": "random", "dtype": "float32", "shape": str(2**33)}
    return spilled, [
        refused,
        as_npy,
        Case("sort", generated, "npy", b"", None),
        Case("scan", generated, "npy", b"", None),
    ]


def _sort(random: np.random.Generator, data: Columns, keys: Array) -> tuple[dict[str, str], Columns]:
    options = {"order": str(random.choice(["asc", "desc"]))}
    order = np.argsort(keys.astype("float64") * (1 if options["order"] == "asc" else -1), kind="stable")
    if random.random() < 0.2:
        order = order[: random.integers(1, len(keys) + 1)]
        options["limit"] = str(len(order))
    if "k" in data:
        options["by"] = "k"
    elif random.random() < 0.3:
        return options | {"output": "indices"}, {"": order}
    return options, {name: column[order] for name, column in data.items()}


def _scan(random: np.random.Generator, data: Columns, keys: Array) -> tuple[dict[str, str], Columns]:
    op = str(random.choice(["sum", "min", "max"]))
    if op != "sum":
        scanned = (np.minimum if op == "min" else np.maximum).accumulate(keys)
    elif keys.dtype.kind == "f":
        scanned = keys.cumsum(dtype="float64").astype(keys.dtype)
    else:
        scanned = keys.cumsum(dtype=f"{keys.dtype.kind}8")
    return ({"op": op, "column": "k"}, data | {f"k_{op}": scanned}) if "k" in data else ({"op": op}, {"": scanned})


def _rank(random: np.random.Generator, data: Columns, keys: Array) -> tuple[dict[str, str], Columns]:
    ranks = np.sort(keys).searchsorted(keys) + 1
    return ({"method": "min", "by": "k"}, data | {"rank": ranks}) if "k" in data else ({"method": "min"}, {"": ranks})


def _unique(random: np.random.Generator, data: Columns, keys: Array) -> tuple[dict[str, str], Columns]:
    firsts = np.unique(keys, return_index=True)[1]
    return {"by": "k"} if "k" in data else {}, {name: column[firsts] for name, column in data.items()}


def _quantile(random: np.random.Generator, data: Columns, keys: Array) -> tuple[dict[str, str], Columns]:
    q = np.array([random.integers(1, 100) / 100])
    options, found = {"q": str(q[0]), "method": "lower"}, np.quantile(keys, q, method="lower")
    return (options | {"column": "k"}, {"q": q, "k": found}) if "k" in data else (options, {"": found})


_ANSWERS = {"sort": _sort, "scan": _scan, "rank": _rank, "unique": _unique, "quantile": _quantile}


def search(random: np.random.Generator) -> tuple[Case, Case]:
    """The items to store, and a search that lacks only their id."""
    items, needles = np.sort(random.integers(0, 10**6, 50_000)), random.integers(0, 10**6, 5000)
    stored = Case("datasets", {}, "npy", _encode("npy", {"": items}), None)
    return stored, Case("search", {}, "npy", _encode("npy", {"": needles}), {"": items.searchsorted(needles)})


def _encode(format: str, data: Columns) -> bytes:
    file = io.BytesIO()
    if format == "raw":
        file.write(data[""].tobytes())
    elif format == "json":
        file.write(json.dumps(data[""].tolist()).encode())
    elif format == "npy":
        np.save(file, data[""])
    elif format == "csv":
        csv.write_csv(pa.table(data), file)
    elif format == "parquet":
        parquet.write_table(pa.table(data), file)
    else:
        with pa.ipc.new_file(file, (table := pa.table(data)).schema) as writer:
            writer.write_table(table)
    return file.getvalue()


def _decode(format: str, answer: bytes) -> Columns:
    if format == "json":
        return {"": np.array(json.loads(answer))}
    if format == "npy":
        return {"": np.load(io.BytesIO(answer))}
    table = _TABLE_READERS[format](pa.BufferReader(answer))
    return {name: table[name].to_numpy() for name in table.column_names}
