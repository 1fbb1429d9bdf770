"""Sort and scan on a GPU server."""

from sortyard._client import AsyncClient, Client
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
from sortyard._types import Dataset, Plan

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "Client",
    "Dataset",
    "Error",
    "InvalidRequest",
    "NotFound",
    "OutOfMemory",
    "Overflow",
    "Plan",
    "ServerError",
    "Unauthorized",
    "Unavailable",
    "__version__",
]
