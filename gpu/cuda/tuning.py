"""Block and tile sizes, from the device's limits and what measured best on Hopper."""

from msgspec import Struct

from gpu.memory.units import KIB

BINS = 256
REPAIR_THREADS, REPAIR_ITEMS = 256, 8
LONGEST_SHORT_RUN = 32  # of ties, which the repair ranks by itself
SPLIT_ITEMS = 8
RANK_TILE_BITS = 13  # a block puts so many bits of places in order, in shared memory
CSV_CHUNK = 256  # the bytes that one thread reads

# Larger tiles mean longer runs in each store; these are the largest that 64 registers hold.
_PASS_ITEMS_BY_PAYLOAD_AND_KEY = {
    0: {1: 20, 2: 20, 4: 20, 8: 12},
    4: {1: 16, 2: 16, 4: 16, 8: 12},
    8: {1: 12, 2: 12, 4: 12, 8: 10},
}
_BLOCK_SORT_ITEMS = 16
_SCAN_BYTES_PER_THREAD = 128
_STATIC_SHARED_BYTES = 3 * KIB


class Tuning(Struct, frozen=True, cache_hash=True):
    arch: int  # 90 for sm_90
    multiprocessors: int
    max_threads: int  # in a block
    max_shared_bytes: int  # in a block
    # A radix pass takes this many tiles in a launch. It bounds the scratch and the counts.
    tiles_per_launch: int = 1 << 16
    # From this many wide keys on, looking at a sample costs less than the passes that it saves.
    repairs_from: int = 1 << 22

    @property
    def threads(self) -> int:
        return 512 if self.max_threads >= 512 else BINS

    @property
    def counter_bytes(self) -> int:
        return self.threads // 32 * BINS * 4

    @property
    def split_tile(self) -> int:
        return self.threads * SPLIT_ITEMS

    def pass_items(self, key_bytes: int, payload_bytes: int) -> int:
        wanted = _PASS_ITEMS_BY_PAYLOAD_AND_KEY[payload_bytes][key_bytes]
        return self._items_that_fit(wanted, key_bytes + payload_bytes, 0)

    def pass_tile(self, key_bytes: int, payload_bytes: int) -> int:
        return self.threads * self.pass_items(key_bytes, payload_bytes)

    def pass_shared_bytes(self, key_bytes: int, payload_bytes: int) -> int:
        staging = self.pass_tile(key_bytes, payload_bytes) * (key_bytes + payload_bytes)
        return max(staging, self.counter_bytes)

    def block_sort_items(self, key_bytes: int) -> int:
        return self._items_that_fit(_BLOCK_SORT_ITEMS, key_bytes + 4, self.counter_bytes)

    def block_sort_tile(self, key_bytes: int) -> int:
        return self.threads * self.block_sort_items(key_bytes)

    def block_sort_shared_bytes(self, key_bytes: int) -> int:
        return self.counter_bytes + self.block_sort_tile(key_bytes) * (key_bytes + 4)

    def scan_items(self, word_bytes: int) -> int:
        return _SCAN_BYTES_PER_THREAD // word_bytes

    def scan_threads(self, word_bytes: int) -> int:
        """Larger tiles wait less for one another, where three of them fit a multiprocessor."""
        return self.threads if word_bytes == 8 and self.max_shared_bytes >= 224 * KIB else 256

    def scan_tile(self, word_bytes: int) -> int:
        return self.scan_threads(word_bytes) * self.scan_items(word_bytes)

    def scan_shared_bytes(self, word_bytes: int) -> int:
        return self.scan_threads(word_bytes) * (_SCAN_BYTES_PER_THREAD + 16)

    def resident_blocks(self, wanted: int, shared_bytes: int) -> int:
        """How many blocks the compiler should leave registers for."""
        return max(1, min(wanted, self.max_shared_bytes // shared_bytes))

    def _items_that_fit(self, wanted: int, item_bytes: int, taken: int) -> int:
        room = self.max_shared_bytes - _STATIC_SHARED_BYTES - taken
        return min(wanted, room // (item_bytes * self.threads))
