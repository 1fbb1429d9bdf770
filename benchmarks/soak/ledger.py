"""What became of every request."""

import threading
from collections import Counter
from enum import StrEnum


class Fault(StrEnum):
    """Any one of these fails the run."""

    WRONG = "Wrong results"
    LOST = "Acknowledged jobs or durable datasets lost"
    CONTRACT = "Errors outside the contract, 5xx or other"
    DROPPED = "Connections dropped or hung while the service lived"
    LEFT = "Jobs, deleted datasets or processes left behind"
    TRACEBACK = "Tracebacks in the server's log"
    HALTED = "Errors that stopped the soak or a client"


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.admitted: Counter[str] = Counter()  # jobs that fit, by how they ended
        self.events: Counter[str] = Counter()
        self.faults: dict[Fault, list[str]] = {fault: [] for fault in Fault}

    def ended(self, how: str) -> None:
        with self._lock:
            self.admitted[how] += 1

    def count(self, event: str) -> None:
        with self._lock:
            self.events[event] += 1

    def fault(self, kind: Fault, detail: str) -> None:
        self.faults[kind].append(detail)

    def total(self) -> int:
        with self._lock:
            return self.admitted.total()
