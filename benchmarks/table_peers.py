"""Polars and DuckDB on all cores, an Arrow table in and one out. Neither is asked for a stable sort."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa


class Polars:
    def __init__(self) -> None:
        import polars

        self._polars = polars

    def _as_arrow(self, frame: Any) -> pa.Table:
        return frame.to_arrow(compat_level=self._polars.CompatLevel.newest())  # its own text layout, unconverted

    def sort(self, table: pa.Table, by: list[str]) -> pa.Table:
        return self._as_arrow(self._polars.from_arrow(table).sort(by))

    def scan(self, table: pa.Table, column: str, group_by: str) -> pa.Table:
        sums = self._polars.col(column).cum_sum().over(group_by).alias(f"{column}_sum")
        return self._as_arrow(self._polars.from_arrow(table).with_columns(sums))

    def sort_file(self, source: Path, target: Path, by: list[str]) -> None:
        self._polars.scan_parquet(source).sort(by).sink_parquet(target, compression="snappy")


class DuckDB:
    def __init__(self) -> None:
        import duckdb

        self._database = duckdb.connect()
        self._database.execute("SET enable_progress_bar = false")

    def _query(self, table: pa.Table, text: str) -> pa.Table:
        # In batches, so that its threads share the scan.
        self._database.register("t", pa.Table.from_batches(table.to_batches(1 << 20)))
        return self._database.sql(text).to_arrow_table()

    def sort(self, table: pa.Table, by: list[str]) -> pa.Table:
        return self._query(table, f"SELECT * FROM t ORDER BY {', '.join(by)}")

    def scan(self, table: pa.Table, column: str, group_by: str) -> pa.Table:
        """SQL has no order of rows, so `column`, which rises, stands for it."""
        window = f"PARTITION BY {group_by} ORDER BY {column} ROWS UNBOUNDED PRECEDING"
        return self._query(
            table, f"SELECT *, (sum({column}) OVER ({window}))::BIGINT AS {column}_sum FROM t ORDER BY {column}"
        )

    def sort_file(self, source: Path, target: Path, by: list[str]) -> None:
        self._database.execute(f"COPY (FROM '{source}' ORDER BY {', '.join(by)}) TO '{target}' (COMPRESSION snappy)")


def installed() -> dict[str, Polars | DuckDB]:
    return {kind.__name__: kind() for kind in (Polars, DuckDB) if find_spec(kind.__name__.lower())}
