"""Copies between the arena and the card, pinning arena pages the first time they are used."""

import ctypes
import logging
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from mmap import PAGESIZE, mmap

from gpu.cores import usable_cores
from gpu.cuda.card import Driver
from gpu.errors import DeviceError
from gpu.memory.host import madvise
from gpu.memory.units import MIB, round_up

log = logging.getLogger("sortyard.worker")

# Below this, a pageable copy is over before pinning would be.
_WORTH_PINNING = MIB // 4
# Pins are released whole, so they are kept small.
_LARGEST_PIN = 64 * MIB
_MAPPED_AT_ONCE = 8 * MIB
_MOST_THREADS = 16
_MADV_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, and the driver then maps the pages itself


class PinnedArena:
    def __init__(self, driver: Driver, arena: mmap) -> None:
        self._driver = driver
        self._first_byte = ctypes.c_char.from_buffer(arena)  # keeps the arena mapped
        self._base = ctypes.addressof(self._first_byte)
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._warned = False
        self._mappers = ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "map")
        self._turn = threading.Lock()  # pins must not change between a look at them and its copy

    def copy_in(self, device: int, offset: int, size: int) -> None:
        with self._turn:
            for start, stop in self._pieces(offset, offset + size):
                self._driver.copy_in(device + start - offset, self._base + start, stop - start)

    def copy_out(self, offset: int, device: int, size: int, aside: bool = False) -> None:
        copy = self._driver.copy_out_aside if aside else self._driver.copy_out
        with self._turn:
            for start, stop in self._pieces(offset, offset + size):
                copy(self._base + start, device + start - offset, stop - start)

    def pin(self, start: int, stop: int) -> None:
        with self._turn:
            for _ in self._pieces(start, stop):
                pass

    def unpin(self, start: int, stop: int) -> None:
        with self._turn:
            self._driver.synchronize_all()
            touched = slice(bisect_right(self._stops, start), bisect_left(self._starts, stop))
            for pin in self._starts[touched]:
                self._driver.unpin(self._base + pin)
            del self._starts[touched], self._stops[touched]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """One copy may not cross the edge of a pin. Each piece moves while the next is pinned."""
        mapping: list[Future[int]] = []
        mapped_to = start
        while start < stop:
            position = bisect_right(self._stops, start)
            next_pin = self._starts[position] if position < len(self._starts) else stop
            if next_pin <= start:
                end = min(stop, self._stops[position])
            else:
                if mapped_to <= start:
                    mapping += self._map_ahead(start, mapped_to := min(stop, next_pin))
                end = min(stop, next_pin, start - start % PAGESIZE + _LARGEST_PIN)
                if end - start >= _WORTH_PINNING:
                    self._pin(position, start - start % PAGESIZE, round_up(end, PAGESIZE))
            yield start, end
            start = end
        if mapping:
            wait(mapping)  # or they could bring back pages that have since been returned

    def _map_ahead(self, start: int, stop: int) -> list[Future[int]]:
        """Most of a first pin's time goes to clearing and mapping pages, which the driver would do on one thread."""
        starts = range(start - start % PAGESIZE, stop - _MAPPED_AT_ONCE, _MAPPED_AT_ONCE)
        return [self._mappers.submit(madvise, self._base + at, _MAPPED_AT_ONCE, _MADV_POPULATE_WRITE) for at in starts]

    def _pin(self, position: int, start: int, stop: int) -> None:
        try:
            self._driver.pin(self._base + start, stop - start)
        except (MemoryError, DeviceError) as error:
            # Pageable copies are slower but as right. A broken context fails the copy as well.
            if not self._warned:
                log.warning("host memory could not be pinned, so copies are slower: %s", error)
            self._warned = True
        else:
            self._starts.insert(position, start)
            self._stops.insert(position, stop)
