"""Each key's latest requests for work, for the status page. They are kept in memory only."""

import time
from collections import defaultdict, deque
from datetime import UTC, datetime

from pydantic import BaseModel

from service.core.errors import Problem

_KEPT = 10  # of those that succeeded, and as many of those that failed, which a flood of the first would bury
_LONGEST_QUERY = 300


class RecentRequest(BaseModel):
    route: str
    query: str
    status: int
    error: str | None
    seconds: float
    finished_at: datetime


class RecentRequests:
    def __init__(self) -> None:
        self._kept = defaultdict[tuple[str, bool], deque[tuple[float, str, bytes, int, str | None, float]]](
            lambda: deque(maxlen=_KEPT)
        )

    def note(self, owner: str, route: str, query: bytes, status: int, problem: Problem | None, seconds: float) -> None:
        entry = time.time(), route, query[:_LONGEST_QUERY], status, problem.detail if problem else None, seconds
        self._kept[owner, problem is None].append(entry)

    def of(self, owner: str) -> list[RecentRequest]:
        entries = sorted([*self._kept[owner, True], *self._kept[owner, False]], key=lambda entry: entry[0])
        return [
            RecentRequest(
                route=route,
                query=query.decode(errors="replace"),
                status=status,
                error=error,
                seconds=round(seconds, 6),
                finished_at=datetime.fromtimestamp(at, UTC),
            )
            for at, route, query, status, error, seconds in entries
        ]
