"""Gives a stretch of the arena its pages, before anything touches it."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from mmap import mmap

from gpu.cores import usable_cores
from gpu.memory.host import madvise
from gpu.memory.units import MIB, round_up

HUGE_PAGE = 2 * MIB

_AT_ONCE = 32 * MIB
_MOST_THREADS = 16
_MADV_COLLAPSE = 25  # from Linux 6.1, whatever the system's setting for huge pages of shared memory


def reserve_pages(descriptor: int, arena: mmap, start: int, stop: int) -> None:
    """Raises OSError if there are not enough. The stretch must have no pages yet.

    Small pages are taken by one thread at a time, and each process then maps each by itself. Huge ones are taken on all
    cores, and cost almost nothing to map, so they are used wherever the system has any.
    """
    starts = range(round_up(start, HUGE_PAGE), stop - _AT_ONCE + 1, _AT_ONCE)
    if starts:
        with suppress(OSError), ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "pages") as pool:
            list(pool.map(lambda at: _take_huge_pages(arena, at), starts))  # the first failure cancels the rest
    os.posix_fallocate(descriptor, start, stop - start)


def _take_huge_pages(arena: mmap, start: int) -> None:
    # Only a stretch that has one page can be collapsed. A read fails with an error where a store would get SIGBUS.
    with open("/dev/zero", "rb", buffering=0) as zeros, memoryview(arena) as view:
        os.readv(zeros.fileno(), [view[at : at + 1] for at in range(start, start + _AT_ONCE, HUGE_PAGE)])
    if madvise(ctypes.addressof(ctypes.c_char.from_buffer(arena, start)), _AT_ONCE, _MADV_COLLAPSE):
        raise OSError("no huge pages")
