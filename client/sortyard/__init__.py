"""Sort and scan on a GPU server."""

from typing import TYPE_CHECKING

from sortyard._errors import (
    Error,
    InvalidRequest,
    NotFound,
    OutOfMemory,
    Overflow,
    ServerError,
    Unauthorized,
    Unavailable,
)
from sortyard._types import Dataset, Job, Plan

if TYPE_CHECKING:
    from sortyard._client import AsyncClient, Client

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "Client",
    "Dataset",
    "Error",
    "InvalidRequest",
    "Job",
    "NotFound",
    "OutOfMemory",
    "Overflow",
    "Plan",
    "ServerError",
    "Unauthorized",
    "Unavailable",
    "__version__",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `sortyard serve` starts without httpx.
    if name not in ("Client", "AsyncClient"):
        raise AttributeError(f"module 'sortyard' has no attribute {name!r}")
    from sortyard import _client

    return getattr(_client, name)
