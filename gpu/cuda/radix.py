"""A stable radix sort of keys, and optionally a payload, that are on the card."""

from dataclasses import dataclass

from gpu.cuda.card import Card
from gpu.cuda.layout import BIN_TABLE_BYTES, STATUS_ROW_BYTES
from gpu.cuda.transfer import Buffers
from gpu.cuda.tuning import BINS
from gpu.memory.units import ceil_div
from gpu.ordering import KeyOrder


@dataclass(slots=True)
class RadixSort:
    card: Card
    count: int
    keys: Buffers
    order: KeyOrder
    payload: Buffers
    payload_bytes: int
    scratch: int

    def run(self, number_items: bool) -> None:
        """Leaves the result in the current buffers. `number_items` makes positions the payload."""
        if self.count <= self.card.tuning.block_sort_tile(self.order.width):
            words = (*self._take_turn(number_items), self.payload_bytes, self.count, *self.order.words)
            self.card.launch("block_sort", 1, *words, variant=self._key_type)
            return
        self._count_digits()
        for digit in range(self.order.width):
            self._pass(digit, number_items and digit == 0)

    @property
    def _key_type(self) -> tuple[int, ...]:
        return self.order.width, self.order.is_float

    def _take_turn(self, number_items: bool) -> tuple[int, ...]:
        keys, payload = self.keys, self.payload
        addresses = keys.current, keys.spare, 0 if number_items else payload.current, payload.spare
        keys.swap()
        payload.swap()
        return addresses

    def _count_digits(self) -> None:
        card, digits = self.card, self.order.width
        card.driver.zero(self.scratch, digits * BIN_TABLE_BYTES)
        words = (self.keys.current, self.count, self.scratch, *self.order.words)
        card.launch("count_digits", card.blocks_for(self.count), *words, variant=self._key_type)
        card.launch("offset_bins", digits, self.scratch, variant=self._key_type, threads=BINS)

    def _pass(self, digit: int, number_items: bool) -> None:
        card, digits = self.card, self.order.width
        tile = card.tuning.pass_tile(digits, self.payload_bytes)
        portion = tile * card.tuning.tiles_per_launch
        addresses = self._take_turn(number_items)
        starts = self.scratch + digit * BIN_TABLE_BYTES
        ticket = self.scratch + (digits + 2) * BIN_TABLE_BYTES
        for launch, first in enumerate(range(0, self.count, portion)):
            count = min(portion, self.count - first)
            tiles = ceil_div(count, tile)
            next_starts = self.scratch + (digits + launch % 2) * BIN_TABLE_BYTES
            card.driver.zero(ticket, (1 + tiles) * STATUS_ROW_BYTES)
            words = (*addresses, first, count, starts, next_starts, ticket, ticket + STATUS_ROW_BYTES, 8 * digit)
            card.launch("radix_pass", tiles, *words, *self.order.words, variant=(*self._key_type, self.payload_bytes))
            starts = next_starts
