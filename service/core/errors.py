"""Every error that a caller can get."""

import json
from http import HTTPStatus
from typing import Any

from gpu.errors import Flaw, Resource

STATUSES = {
    "malformed_input": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "upload_timeout": 408,
    "conflict": 409,
    "too_large": 413,
    "unsupported_format": 415,
    "range_not_satisfiable": 416,
    "invalid_option": 422,
    "unsupported_type": 422,
    "ambiguous_input": 422,
    "overflow": 422,
    "not_sorted": 422,
    "quota_exceeded": 429,
    "worker_crashed": 500,
    "internal": 500,
    "store_failed": 502,
    "queue_full": 503,
    "not_ready": 503,
    "timeout": 504,
    "out_of_memory": 507,
}
MEDIA_TYPE = "application/problem+json"


class Problem(Exception):
    """`detail` names the cause and the remedy; `fields` join it in the RFC 9457 body."""

    def __init__(self, code: str, detail: str, **fields: Any) -> None:
        super().__init__(detail)
        self.code = code
        self.status = STATUSES[code]
        self.detail = detail
        self.fields = fields
        self.headers: dict[str, str] = {}
        if fields.get("retryable", self.status in (429, 503)):
            self.headers["Retry-After"] = "1"
        if self.status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"

    def body(self) -> bytes:
        head = {"type": "about:blank", "title": HTTPStatus(self.status).phrase, "status": self.status}
        return json.dumps(head | {"code": self.code, "detail": self.detail} | self.fields).encode()


class Stalled(Problem):
    def __init__(self) -> None:
        super().__init__("upload_timeout", "The upload stalled or was too slow. Send 64 KiB a second or more.")


class HeadTooLarge(Problem):
    def __init__(self) -> None:
        super().__init__("too_large", "The URL and headers, or the trailers, are over 64 KiB. Put data in the body.")
        self.status = 431


class ClientGone(Exception):
    """The caller disconnected, so there is nobody to answer."""


class StartupError(Exception):
    """The service cannot start as it is set up."""


def out_of_memory(
    resource: Resource,
    required: int | None,
    available: int | None,
    *,
    retryable: bool,
    max_items: int | None = None,
    spill_fits: bool | None = None,
) -> Problem:
    what = "disk space" if resource == "disk" else f"{resource} memory"
    detail = f"The request ran out of {what}."
    if required is not None and available is not None:
        detail = f"The request needs {required:,} bytes of {what} and {available:,} are available."
    setting = "SORTYARD_DISK_LIMIT" if resource == "disk" else f"SORTYARD_{resource.upper()}_MEMORY_LIMIT"
    smaller = f"at most {max_items:,} items" if max_items else "less data"
    if retryable:
        detail += f" Others hold the rest for now: try again, or send {smaller}."
    else:
        detail += f" Send {smaller}, or raise {setting} if the machine has more."
    if spill_fits:
        detail += " With spill=true it would succeed, in pieces."
    return Problem(
        "out_of_memory",
        detail,
        resource=resource,
        required_bytes=required,
        available_bytes=available,
        max_items=max_items,
        retryable=retryable,
        spill_fits=spill_fits,
    )


def timed_out(seconds: float) -> Problem:
    return Problem("timeout", f"The job took over {seconds:g} s. Send less, or raise timeout or SORTYARD_JOB_TIMEOUT.")


def overflowed(index: int, type: str, column: str | None = None) -> Problem:
    subject = "The result" if column is None else f"The result for {quote(column)}"
    detail = f"{subject} at index {index} does not fit {type}. Use out_dtype=float64 or overflow=wrap."
    return Problem("overflow", detail, index=index)


def flawed(flaw: Flaw, index: int) -> Problem:
    if flaw == "not sorted":
        detail = f"The sorted dataset is out of order at index {index}. Sort it, or give the order that it is in."
        return Problem("not_sorted", detail, index=index)
    detail = f"Row {index} is empty, and an integer cannot say so. Use method=linear or midpoint, which give NaN."
    return Problem("invalid_option", detail, index=index)


def quote(value: object) -> str:
    """A caller's value, safe and short enough to repeat in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
