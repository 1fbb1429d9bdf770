"""Memory that a caller on this host shares with the server. Its owner may change any of it at any moment.

A segment starts with three 64-bit counters, by which the caller's own copies overlap those to and from the card. They
only ever say when to copy, and never where. `client/sortyard/_segments.py` has the other side.
"""

import ctypes
import time
from collections.abc import Iterator
from mmap import mmap

from gpu.errors import InputMissing
from gpu.memory.units import KIB, MIB

HEADER_BYTES = 64 * KIB  # the items follow
FILLED = 0  # how many bytes of its input the caller has written
DELIVERED = 1  # how many bytes of the answer are there
ATTEMPTS = 2  # at writing the answer. What an earlier one delivered does not count

_STEP = 32 * MIB
# The card waits only for a caller who keeps up. Another's job is put back until all its input is there.
_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 0.005, 10e9
_POLL_SECONDS = 0.0001


class Segment:
    def __init__(self, descriptor: int, size: int) -> None:
        """It must be sealed against shrinking, or a read could be SIGBUS."""
        self.map = mmap(descriptor, HEADER_BYTES + size)
        self.size = size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))
        self.counters = memoryview(self.map)[:HEADER_BYTES].cast("Q")


class Flow:
    """The progress of one job's copies. Offsets count from the arena's start, wherever the segments lie."""

    def __init__(self) -> None:
        self._source: tuple[Segment, range] | None = None
        self._target: tuple[Segment, int] | None = None
        self._patience = 0.0
        self._delivered = 0

    def follow(self, source: Segment, offset: int) -> None:
        self._source = source, range(offset, offset + source.size)
        self._patience = _PATIENCE_SECONDS

    def lead(self, target: Segment, offset: int) -> None:
        self._target = target, offset
        target.counters[DELIVERED] = 0
        target.counters[ATTEMPTS] = target.counters[ATTEMPTS] % 2**63 + 1

    def arriving(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """The offset and size of each part, once it is there."""
        if self._source is None or offset not in self._source[1]:
            yield offset, size
            return
        segment, span = self._source
        self._patience += size / _SLOWEST_BYTES_PER_SECOND
        for start, count in _parts(offset, size):
            while segment.counters[FILLED] < start + count - span.start:
                since = time.perf_counter()
                time.sleep(_POLL_SECONDS)
                self._patience -= time.perf_counter() - since
                if self._patience < 0:
                    raise InputMissing
            yield start, count

    def leaving(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """Each part must have landed before the next is asked for."""
        if self._target is None or offset != self._target[1] + self._delivered:
            yield offset, size
            return
        for start, count in _parts(offset, size):
            yield start, count
            self._delivered += count
            self._target[0].counters[DELIVERED] = self._delivered


def _parts(offset: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(_STEP, offset + size - start)) for start in range(offset, offset + size, _STEP))
