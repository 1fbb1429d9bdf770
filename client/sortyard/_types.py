from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal

from sortyard._operations import OperationName

Restore = Callable[[Any], Any]  # from a decoded answer to the kind that was sent


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Data that is kept on the server. Pass it wherever an array goes."""

    id: str
    state: str
    bytes: int
    durable: bool
    format: str | None
    expires_at: datetime | None
    # Each is None if the server does not know it.
    shape: tuple[int, ...] | None = field(default=None, compare=False)
    dtype: str | None = field(default=None, compare=False)
    columns: list[str] | None = field(default=None, compare=False)
    sorted_by: list[dict[str, str | None]] | None = field(default=None, compare=False)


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
    job: OperationName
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
    known: dict[str, Any] = {field.name: description.get(field.name) for field in fields(Dataset)}
    known["shape"] = None if known["shape"] is None else tuple(known["shape"])
    known["expires_at"] = known["expires_at"] and datetime.fromisoformat(known["expires_at"])
    return Dataset(**known)


def plan_from(description: dict[str, Any]) -> Plan:
    return Plan(**{field.name: description[field.name] for field in fields(Plan)})
