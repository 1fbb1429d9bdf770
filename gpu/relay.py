"""Passes a long row's running total from one piece to the next, which another thread may be running."""

from concurrent.futures import Future

from msgspec.structs import replace

from gpu.errors import Cancelled
from gpu.tasks import Carry, Scan


class Relay:
    def __init__(self, previous: "Relay | None") -> None:
        self._incoming: Future[Carry | None] | None = previous._outgoing if previous else None
        self._outgoing: Future[Carry | None] = Future()

    def resume(self, task: Scan) -> Scan:
        """Waits for the piece before, so it is called as late as can be."""
        if self._incoming is None:
            return task
        if (carry := self._incoming.result()) is None:
            raise Cancelled
        return replace(task, initial=carry.total, overflowed=carry.overflowed)

    def hand_on(self, carry: Carry) -> None:
        self._outgoing.set_result(carry)

    def close(self) -> None:
        """If this piece has failed, the next one stops too."""
        if not self._outgoing.done():
            self._outgoing.set_result(None)
