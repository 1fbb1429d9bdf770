"""Where each buffer of a task lies in its block of device memory.

The plan is the size of this layout and the kernels use nothing else, so the two cannot drift.
"""

from functools import lru_cache
from typing import NamedTuple

from gpu.cuda.tuning import BINS, SCAN_ITEMS, SCAN_THREADS, Tuning
from gpu.memory.units import ceil_div, round_up
from gpu.tasks import Scan, Sort, Task, width

_ALIGNMENT = 256
BIN_TABLE_BYTES = BINS * 8
STATUS_ROW_BYTES = BINS * 4
SCAN_REPORT_BYTES = 256


class SortLayout(NamedTuple):
    size: int
    keys: tuple[int, int]  # two buffers that take turns; other columns pass through them too
    payload: tuple[int, int]
    payload_bytes: int
    carried: int | None  # the column that is the payload; else positions are
    scratch: int


class ScanLayout(NamedTuple):
    size: int
    items: int
    nulls: int
    out: int
    scratch: int  # a report, then two trees
    tree_bytes: int
    tiles: int


class _Block:
    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        offset = self.size
        self.size += round_up(size, _ALIGNMENT)
        return offset


def of(task: Task, tuning: Tuning) -> SortLayout | ScanLayout:
    return of_sort(task, tuning) if isinstance(task, Sort) else of_scan(task)


@lru_cache(maxsize=1024)
def of_sort(task: Sort, tuning: Tuning) -> SortLayout:
    count = task.count
    key_columns = [key.column for key in task.keys]
    others = [column for column in task.returned if column != key_columns[0]]
    carried, payload_bytes = None, 0
    if len(task.keys) > 1 or task.indices or others:
        payload_bytes = 4 if count <= 2**32 else 8
    if len(task.keys) == len(others) == 1 and not task.indices and width(task.columns[others[0]]) in (4, 8):
        carried = others.pop()
        payload_bytes = width(task.columns[carried])

    key_widths = [width(task.columns[column]) for column in key_columns]
    widest = max(key_widths + [width(task.columns[column]) for column in others])
    if task.indices and payload_bytes == 4:
        widest = max(widest, 4)  # the positions are widened into both key buffers at the end

    block = _Block()
    keys = block.take(count * widest), block.take(count * widest)
    payload = block.take(count * payload_bytes), block.take(count * payload_bytes)
    scratch = block.take(max(_radix_scratch(count, key, payload_bytes, tuning) for key in key_widths))
    return SortLayout(block.size, keys, payload, payload_bytes, carried, scratch)


def _radix_scratch(count: int, key_bytes: int, payload_bytes: int, tuning: Tuning) -> int:
    tiles = min(ceil_div(count, tuning.pass_tile(key_bytes, payload_bytes)), tuning.tiles_per_launch)
    # A table of bins for each digit and two for carries; a ticket, and a row for each tile.
    return (key_bytes + 2) * BIN_TABLE_BYTES + (1 + tiles) * STATUS_ROW_BYTES


@lru_cache(maxsize=1024)
def of_scan(task: Scan) -> ScanLayout:
    count, item_bytes = task.count, width(task.columns[0])
    tiles = ceil_div(count, SCAN_THREADS * SCAN_ITEMS)
    nodes = sum((tiles >> 5 * level) + 1 for level in range(8))
    tree_bytes = nodes * 32  # the widest state has four pieces

    block = _Block()
    items = block.take(count * item_bytes)
    nulls = block.take(count * task.nullable)
    # Fortran input lands in the output's buffer first.
    out = block.take(count * max(width(task.out_dtype), item_bytes * task.fortran))
    scratch = block.take(SCAN_REPORT_BYTES + 2 * tree_bytes)
    return ScanLayout(block.size, items, nulls, out, scratch, tree_bytes, tiles)
