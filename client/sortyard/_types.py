import builtins
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, TypedDict

from numpy.typing import DTypeLike

Names = Hashable | Iterable[Hashable]  # a pandas column's label need not be a string
Order = Literal["asc", "desc"]
Nulls = Literal["last", "first"]
Restore = Callable[[Any], Any]  # from the pyarrow Table of an answer to the kind that was sent


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Data that is kept on the server. Pass it wherever an array goes."""

    id: str
    state: str
    bytes: int
    durable: bool
    format: str | None
    expires_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    algorithm: str
    fits: bool
    max_items: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """An asynchronous job, as it was when the server described it. `error` is a failed job's problem."""

    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    progress: float
    job: Literal["sort", "scan"]
    query: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    result_bytes: int | None
    error: Mapping[str, Any] | None = field(hash=False)
    _restore: Restore | None = field(default=None, repr=False, compare=False)


def job_from(description: dict[str, Any], restore: Restore | None = None) -> Job:
    known = {field.name: description[field.name] for field in fields(Job) if field.repr}
    known |= {name: datetime.fromisoformat(text) for name, text in known.items() if name.endswith("_at") and text}
    return Job(**known, _restore=restore)


def dataset_from(description: dict[str, Any]) -> Dataset:
    known = {field.name: description[field.name] for field in fields(Dataset)}
    known["expires_at"] = known["expires_at"] and datetime.fromisoformat(known["expires_at"])
    return Dataset(**known)


def plan_from(description: dict[str, Any]) -> Plan:
    return Plan(**{field.name: description[field.name] for field in fields(Plan)})


class JobOptions(TypedDict, total=False):
    axis: int | Literal["none"] | None
    offsets: str
    dtype: DTypeLike
    shape: int | tuple[int, ...]
    format: str
    dataset: str
    path: str
    generate: Literal["iota", "ones", "random"]
    seed: int
    slice: str | builtins.slice
    spill: bool
    cluster: bool
    priority: Literal["high", "normal", "low"]
    timeout: float
    out_path: str
    overwrite: bool
    store: bool
    durable: bool
    ttl: float
    group_by: Names
    columns: Names
    within: Hashable
    types: str | Sequence[str] | Mapping[str, Any]
    delimiter: str
    decimal: str
    encoding: str
    header: bool
    skip_rows: int
    date_format: str
    escape_formulas: bool


class OrderOptions(JobOptions, total=False):
    by: Names
    order: Order | Sequence[Order]
    nulls: Nulls | Sequence[Nulls]
    limit: int
    key: Literal["abs"]
    bits: str | tuple[int, int]
    stable: bool
    algorithm: str
    value_dtype: DTypeLike


class SortOptions(OrderOptions, total=False):
    output: Literal["values", "indices", "both"]
    parts: int


class ScanOptions(JobOptions, total=False):
    column: Names
    op: Literal["sum", "prod", "min", "max"]
    exclusive: bool
    reverse: bool
    initial: Any
    out_dtype: DTypeLike
    overflow: Literal["error", "wrap"]
