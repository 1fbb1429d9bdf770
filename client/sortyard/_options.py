"""The options that all operations share: as keywords for a type checker, and as flags for the command."""

import builtins
from collections.abc import Hashable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple, TypedDict

from numpy.typing import DTypeLike, NDArray

from sortyard._formats import MEDIA_TYPES

Names = Hashable | Iterable[Hashable]  # a pandas column's label need not be a string


class RowsOptions(TypedDict, total=False):
    slice: str | builtins.slice
    columns: Names
    format: str


class JobOptions(TypedDict, total=False):
    axis: int | Literal["none"] | None
    offsets: str
    dtype: DTypeLike
    shape: int | tuple[int, ...]
    format: str
    compression: Literal["gzip", "zstd", "snappy", "none"]
    row_group_rows: int
    dataset: str
    path: str | Iterable[str]
    generate: Literal["iota", "ones", "random"]
    seed: int
    slice: str | builtins.slice
    spill: bool
    cluster: bool
    priority: Literal["high", "normal", "low"]
    timeout: float
    out: str | PathLike[str] | NDArray[Any]  # a local file or array, so the server is not told of it
    out_path: str
    overwrite: bool
    parts: int
    manifest: bool
    store: bool
    durable: bool
    ttl: float
    group_by: Names
    columns: Names
    within: Hashable
    types: str | Sequence[str] | Mapping[str, Any]
    lines: bool
    delimiter: str
    decimal: str
    encoding: str
    header: bool
    skip_rows: int
    date_format: str
    quote: Literal["double", "none"]
    escape: Literal["backslash"]
    comment: str
    first_year: int
    escape_formulas: bool


class Flag(NamedTuple):
    metavar: str | None  # None for a switch, which takes no value
    help: str
    repeats: bool = False


VALUE_DTYPE = Flag("TYPE", "raw input is all keys, then all values of this type")
LAYOUT_FLAGS = {
    "dtype": Flag("TYPE", "the items' type, such as int32; makes the input raw bytes"),
    "shape": Flag("N,...", "lengths, such as 20,50"),
}
JOB_FLAGS = LAYOUT_FLAGS | {
    "axis": Flag("AXIS", "an array's axis, or none to flatten"),
    "offsets": Flag("ARRAY", "the array of a .npz that holds the boundaries of ragged rows"),
    "format": Flag("FORMAT", f"the answer's: {', '.join(MEDIA_TYPES)}"),
    "compression": Flag("CODEC", "the answer's: gzip, zstd or none; for Parquet also snappy"),
    "row_group_rows": Flag("N", "rows in each row group of a Parquet answer"),
    "parts": Flag("N", "make -o or --out-path a folder of this many parts"),
    "dataset": Flag("ID", "read this dataset on the server"),
    "path": Flag("PATH", "read this file, folder or glob under the server's data root", repeats=True),
    "generate": Flag("PATTERN", "iota, ones or random: make the input from --dtype, --shape and --seed"),
    "seed": Flag("N", "for --generate random"),
    "slice": Flag(
        "START:STOP:STEP", "START:STOP:STEP of the result's first axis; write --slice=-10: for a negative start"
    ),
    "spill": Flag("true|false", "run a job that does not fit in pieces; --spill=false overrides the server's default"),
    "priority": Flag("PRIORITY", "high, normal or low: its place among your waiting jobs"),
    "timeout": Flag("SECONDS", "seconds from the end of the upload to the answer"),
    "group_by": Flag("COLUMN", "work within groups of a table's rows", repeats=True),
    "columns": Flag("COLUMN", "a table's column to return", repeats=True),
    "within": Flag("COLUMN", "work within each list of this column"),
    "types": Flag("NAME:TYPE", "NAME:TYPE of a column of CSV or JSON", repeats=True),
    "lines": Flag(None, "the input is lines of any bytes, with no header or cells"),
    "delimiter": Flag("CHARACTER", "of CSV; this and the next five override detection"),
    "decimal": Flag("CHARACTER", "the decimal mark of CSV"),
    "encoding": Flag("ENCODING", "of CSV or JSON, such as cp1252"),
    "header": Flag("true|false", "true or false: whether CSV has a row of names"),
    "skip_rows": Flag("N", "lines of CSV above the table"),
    "date_format": Flag("DATE_FORMAT", "of CSV or JSON, as for strptime"),
    "quote": Flag("double|none", "with none, CSV's quotes are ordinary text"),
    "escape": Flag("backslash", 'inside the quotes of CSV, \\" is a quote'),
    "comment": Flag("PREFIX", "lines of CSV that start so are no rows"),
    "first_year": Flag("YEAR", "two-digit years fall in the 100 years from it"),
    "escape_formulas": Flag(None, "make text in a CSV answer safe to open in a spreadsheet"),
}
DATASET_FLAGS = {
    "durable": Flag("true|false", "false keeps it in memory only"),
    "ttl": Flag("SECONDS", "seconds until it is deleted"),
}
DESTINATION_FLAGS = DATASET_FLAGS | {
    "out_path": Flag("PATH", "write this file under the server's data root"),
    "overwrite": Flag(None, "let --out-path replace a file, or a folder of parts"),
    "manifest": Flag("true|false", "whether that folder gets _manifest.json; by default only with --cluster"),
    "store": Flag(None, "keep the answer as a dataset"),
    "cluster": Flag(None, "run on the server's Dask cluster; --path and --out-path are folders of parts"),
}
