"""One form of log line, as text or JSON, for the API process and its children."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

FORMAT_VARIABLE = "SORTYARD_LOG_FORMAT"

_MOST_UNWRITTEN = 10_000

# For whom the work is done: a request's id, or an asynchronous job's.
current_request: ContextVar[str] = ContextVar("current_request", default="")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request = f" [{id}]" if (id := current_request.get()) else ""
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {record.message}{request}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": current_request.get() or None,
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}, default=str)


def log_to(handler: logging.Handler, format: str | None) -> None:
    handler.setFormatter(_Json() if format and format.lower() == "json" else _Text())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)


@contextmanager
def logging_in_background(format: str) -> Iterator[None]:
    """A reader of the log that stalls costs lines, and does not stop the event loop."""
    lines = SimpleQueue[logging.LogRecord]()
    handler, writer = QueueHandler(lines), QueueListener(lines, logging.StreamHandler(sys.stderr))
    handler.addFilter(lambda record: lines.qsize() < _MOST_UNWRITTEN)
    log_to(handler, format)
    writer.start()
    try:
        yield
    finally:
        log_to(logging.StreamHandler(), format)
        writer.stop()
