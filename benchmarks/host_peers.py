"""Sorts in the caller's own process: a NumPy array in, a fresh one out. Polars and DuckDB use all cores."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

Peer = Callable[[NDArray[Any]], Any]


def _polars_sort(keys: NDArray[Any]) -> Any:
    import polars

    return polars.Series(keys).sort().to_numpy()


def _polars_argsort(keys: NDArray[Any]) -> Any:
    import polars

    return polars.Series(keys).arg_sort().to_numpy()


def _duckdb_sort(keys: NDArray[Any]) -> Any:
    import duckdb
    import pyarrow

    with duckdb.connect() as database:
        # In batches, so that its threads share the scan; Arrow out is faster than its NumPy export.
        database.register("t", pyarrow.Table.from_batches(pyarrow.table({"k": keys}).to_batches(1 << 20)))
        return database.sql("SELECT k FROM t ORDER BY k").to_arrow_table()["k"].to_numpy()


def _polars_pairs(pairs: NDArray[Any]) -> Any:
    import polars

    ordered = polars.DataFrame({"k": pairs[0], "v": pairs[1]}).sort("k")
    return ordered["k"].to_numpy(), ordered["v"].to_numpy()


def _duckdb_pairs(pairs: NDArray[Any]) -> Any:
    import duckdb
    import pyarrow

    with duckdb.connect() as database:
        table = pyarrow.table({"k": pairs[0], "v": pairs[1]})
        database.register("t", pyarrow.Table.from_batches(table.to_batches(1 << 20)))
        ordered = database.sql("SELECT k, v FROM t ORDER BY k").to_arrow_table()
        return ordered["k"], ordered["v"]


def _if_installed(module: str, peer: Peer) -> Peer | None:
    return peer if find_spec(module) else None


NAMES = ["NumPy", "Polars", "DuckDB"]
SORTS = [np.sort, _if_installed("polars", _polars_sort), _if_installed("duckdb", _duckdb_sort)]
# NumPy's stable argsort of 2^28 items takes most of a minute, and is no contender.
ARGSORTS = [None, _if_installed("polars", _polars_argsort), None]
PAIR_SORTS = {"Polars": _if_installed("polars", _polars_pairs), "DuckDB": _if_installed("duckdb", _duckdb_pairs)}
SCANS: list[Peer | None] = [np.cumsum, None, None]
