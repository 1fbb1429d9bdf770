"""An in-place quicksort of rows of keys, and optionally a payload, that are on the card.

The host keeps the stack and the card partitions; see partition.cu. A stretch that fits the small
spare buffers is finished by the radix sort.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpu.cuda.card import Card
from gpu.cuda.layout import PIVOT_SAMPLES, QuickLayout
from gpu.cuda.radix import RadixSort
from gpu.cuda.transfer import Buffers, Rows
from gpu.memory.units import ceil_div
from gpu.ordering import KeyOrder

# Good pivots reach the finisher in four or five levels. From this depth on, a pivot halves the range
# of codes instead, so no input takes more than one further level for each bit of the key.
SAMPLED_LEVELS = 12
# Pivots aim a little below the finisher's capacity, since a sample is never exact.
_FILL = 0.9
# Fewer items equal to the pivot than this share are not worth a sweep, and stay with the larger ones.
_FEW_EQUALS = 1 / 16


class _Stretch(NamedTuple):
    start: int
    stop: int
    lowest: int  # bounds on its codes
    highest: int
    depth: int


class QuickSort:
    def __init__(self, card: Card, plan: QuickLayout, block: int, order: KeyOrder, step: Callable[[], None]) -> None:
        self._card = card
        self._plan = plan
        self._block = block
        self._order = order
        self._step = step
        self._variant = order.width, order.is_float

    def run(self, rows: int, length: int, kept: int) -> None:
        """At least the first `kept` items of each row end up in their places."""
        if together := self._plan.capacity // length:
            for row in range(0, rows, together):
                self._finish(row * length, Rows(0, min(together, rows - row), length))
            return
        for start in range(0, rows * length, length):
            stack = [_Stretch(start, start + length, 0, (1 << 8 * self._order.width) - 1, 0)]
            while stack:
                stretch = stack.pop()
                size = stretch.stop - stretch.start
                if size < 2 or stretch.lowest == stretch.highest or stretch.start >= start + kept:
                    continue
                if size <= self._plan.capacity:
                    self._finish(stretch.start, Rows(0, 1, size))
                else:
                    stack += self._partition(stretch)

    def _partition(self, stretch: _Stretch) -> list[_Stretch]:
        """Three ways, in two sweeps. Returns what is greater than the pivot, and what is less."""
        start, stop, lowest, highest, depth = stretch
        self._step()
        pivot = self._sampled_pivot(start, stop) if depth < SAMPLED_LEVELS else (lowest + highest + 1) // 2
        less, equal = self._split(start, stop, pivot - 1) if pivot > lowest else (0, None)
        parts = [_Stretch(start, start + less, lowest, pivot - 1, depth + 1)]
        start += less
        if equal == stop - start:
            return parts
        if less and equal is not None and equal < _FEW_EQUALS * (stop - start):
            return [_Stretch(start, stop, pivot, highest, depth + 1), *parts]
        equal, _ = self._split(start, stop, pivot)
        return [_Stretch(start + equal, stop, pivot + 1, highest, depth + 1), *parts]

    def _sampled_pivot(self, start: int, stop: int) -> int:
        card, sample = self._card, self._block + self._plan.sample
        words = (self._addresses(start)[0], stop - start, PIVOT_SAMPLES, sample, *self._order.words)
        card.launch("sample_codes", card.blocks_for(PIVOT_SAMPLES), *words, variant=self._variant)
        codes = card.read_array(sample, PIVOT_SAMPLES)
        codes.sort()
        finishers = ceil_div(stop - start, max(1, int(_FILL * self._plan.capacity)))
        return int(codes[PIVOT_SAMPLES * (finishers // 2) // finishers])

    def _split(self, start: int, stop: int, bound: int) -> tuple[int, int]:
        """Moves codes up to `bound` to the front. Returns how many those are, and how many are `bound + 1`."""
        card, plan, count = self._card, self._plan, stop - start
        tile, report = card.tuning.split_tile, self._block + plan.report
        words = (
            *(*self._addresses(start), plan.payload_bytes, count, ceil_div(count, tile), bound),
            *(self._block + plan.tile_counts, report, *self._order.words),
        )
        card.driver.zero(report, 16)
        card.launch("split_tiles", ceil_div(count, tile), *words, variant=self._variant)
        card.launch("offset_tiles", 1, *words, variant=self._variant)
        lefts, just_above = card.read_words(report, 2)
        if 0 < lefts < count:
            card.launch("swap_strays", ceil_div(lefts, tile), *words, variant=self._variant)
        return lefts, just_above

    def _finish(self, start: int, rows: Rows) -> None:
        card, plan, block = self._card, self._plan, self._block
        self._step()
        own_keys, own_payload = self._addresses(start)
        keys, payload = Buffers(own_keys, block + plan.spare_keys), Buffers(own_payload, block + plan.spare_payload)
        RadixSort(card, rows, keys, self._order, payload, plan.payload_bytes, block + plan.scratch).run(False)
        if keys.current != own_keys:
            card.driver.copy(own_keys, keys.current, rows.items * self._order.width)
            if plan.payload_bytes:
                card.driver.copy(own_payload, payload.current, rows.items * plan.payload_bytes)

    def _addresses(self, start: int) -> tuple[int, int]:
        plan = self._plan
        return (
            self._block + plan.keys + start * self._order.width,
            self._block + plan.payload + start * plan.payload_bytes,
        )
