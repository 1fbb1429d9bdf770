"""The arena of a server that is still loading, whose first job is known to be coming."""

import os
import threading
from contextlib import suppress
from mmap import mmap

from gpu.memory.host import HostMemory
from gpu.memory.units import MIB, round_up
from service.memory.pages import HUGE_PAGE, reserve_pages

_STEP = 128 * MIB  # large, since each step waits for the GIL
_SHARE_OF_FREE = 4


class HeadStart:
    """Reserves pages from the arena's start."""

    def __init__(self, wanted_bytes: int) -> None:
        self.fd = os.memfd_create("sortyard-arena")
        self._reserved_bytes = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._reserve, args=[wanted_bytes], daemon=True)
        self._thread.start()

    def stop(self) -> int:
        """Returns how many bytes have their pages."""
        self._stopping = True
        self._thread.join()
        return self._reserved_bytes

    def _reserve(self, wanted_bytes: int) -> None:
        most = min(wanted_bytes, HostMemory().free_bytes() // _SHARE_OF_FREE)
        with suppress(OSError):  # the job will report a shortage
            os.ftruncate(self.fd, size := round_up(most + 1, HUGE_PAGE))
            with mmap(self.fd, size) as arena:
                while not self._stopping and self._reserved_bytes + _STEP <= most:
                    reserve_pages(self.fd, arena, self._reserved_bytes, self._reserved_bytes + _STEP)
                    self._reserved_bytes += _STEP
