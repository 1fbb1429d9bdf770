"""A scan task on the card."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpu.arithmetic import arithmetic, integer_range
from gpu.bfloat16 import BFLOAT16
from gpu.cuda import layout
from gpu.cuda.card import Card
from gpu.cuda.items import kind_of
from gpu.cuda.pinning import PinnedArena
from gpu.cuda.transfer import Buffers, Spare, Transfer
from gpu.errors import Overflow
from gpu.memory.units import ceil_div
from gpu.run import Run
from gpu.tasks import Carry, Scan, width


class _Recipe(NamedTuple):
    kernel: str
    word_bytes: int
    checked: bool
    words: tuple[int, ...]  # `ScanArgs`, from `item_kind` to `float_start`


class _Report(NamedTuple):
    """The kernels' `ScanReport`."""

    overflow: int = 0
    non_finite: int = 0
    total: int = 0
    has_items: int = 0
    ends_overflowed: int = 0


@lru_cache(maxsize=1024)
def _recipe(task: Scan) -> _Recipe:
    numbers = arithmetic(task)
    item, out = np.dtype(task.columns[0]).newbyteorder("<"), np.dtype(task.out_dtype)
    is_float, is_extreme = numbers.word.kind == "f", task.op in ("min", "max")
    kernel = f"scan_{'float' if is_float else 'integer'}_{'extreme' if is_extreme else task.op}"
    if is_float:
        # Only float64 items can add up to more than a float64 holds.
        checked = task.op == "sum" and item == np.float64
    elif task.op == "sum" and out.itemsize == 8:
        reach = [int(numbers.start) + limit * task.row_length for limit in integer_range(item)]
        checked = not task.wrap and (task.overflowed or not numbers.lowest <= reach[0] <= reach[1] <= numbers.highest)
    else:
        checked = not task.wrap and not (is_extreme and out == item)

    specials = [numbers.neutral, numbers.start, numbers.empty]
    # Where 32 bits hold both an item and its result, a tile has twice the items.
    word_bytes = (
        4
        if out == item and task.op != "prod" and (item == np.float32 if is_float else is_extreme and item.itemsize <= 4)
        else 8
    )
    if word_bytes == 8:
        bits = list(map(numbers.bits, specials))
    elif is_float:
        with np.errstate(over="ignore"):
            bits = np.array(specials, np.float32).view(np.uint32).tolist()
    else:
        bits = [min(max(int(special), numbers.lowest), numbers.highest) % 2**32 for special in specials]
    lowest, highest = (0, -1) if is_float else (numbers.lowest, numbers.highest)
    words = (
        *(kind_of(task.columns[0]), item.itemsize, kind_of(numbers.word.str), out.itemsize, task.out_dtype == BFLOAT16),
        *(task.exclusive, task.reverse, task.op == "min", checked, task.overflowed),
        *(*bits, lowest % 2**64, highest % 2**64, numbers.bits(numbers.start)),
    )
    return _Recipe("scan_wide_prod" if kernel == "scan_float_prod" else kernel, word_bytes, checked, words)


def scan(task: Scan, run: Run, card: Card, arena: PinnedArena) -> None:
    transfer = Transfer(card, arena, task, run)
    plan, count, block = layout.of_scan(task, card.tuning), task.count, run.block
    items, out, report = block + plan.items, block + plan.out, block + plan.scratch
    nulls = block + plan.nulls if task.nullable else 0
    tree = report + layout.REPORT_BYTES

    rows = transfer.upload_rows(block + plan.boundaries)
    heads = block + plan.heads if rows.offsets else 0
    if nulls:
        transfer.upload_in_rows(1, Buffers(nulls, out))
    transfer.upload_values(0, Buffers(items, out))
    if heads:
        card.driver.zero(heads, 4 * ceil_div(count, 32))
        card.launch("mark_heads", card.blocks_for(rows.number), *rows, count, task.reverse, heads)

    resumed = run.relay.resume(task) if run.relay else task
    recipe = _recipe(resumed)
    tiles = ceil_div(count, card.tuning.scan_tile(recipe.word_bytes))
    words = (items, nulls, out, count, rows.length, heads, *recipe.words, report, tree, tree + plan.tree_bytes)

    def launch(kernel: str) -> _Report:
        card.driver.zero(report, layout.REPORT_BYTES + plan.tree_bytes * (2 if "wide" in kernel else 1))
        card.launch(kernel, tiles, *words, variant=(recipe.word_bytes, rows.number > 1))
        return _Report(*card.read_words(report, 5)) if recipe.checked or run.relay else _Report()

    found = launch(recipe.kernel)
    if found.non_finite:
        found = launch("scan_wide_sum")
    if found.overflow:
        position = ~found.overflow % 2**64
        raise Overflow(task.index_of(count - 1 - position if task.reverse else position))
    if run.relay:
        run.relay.hand_on(_carry(resumed, recipe, found))

    transfer.download(0, out, Spare(items, plan.nulls - plan.items), rows.length)
    if nulls:
        transfer.download(1, nulls, Spare(out, count * width(task.out_dtype)), rows.length)


def _carry(task: Scan, recipe: _Recipe, found: _Report) -> Carry:
    can_be_null = task.nullable or task.columns[0][1] in "mM"
    if can_be_null and not found.has_items:
        return Carry(task.initial, task.overflowed)
    total = found.total
    if recipe.word_bytes == 4 and recipe.kernel != "scan_float_sum":
        numbers = arithmetic(task)
        total = numbers.bits(np.uint32(total).view(f"{numbers.word.kind}4").item())
    return Carry(total, bool(found.ends_overflowed))
