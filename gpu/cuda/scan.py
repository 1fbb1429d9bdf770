"""A scan task on the card."""

import numpy as np

from gpu.arithmetic import arithmetic
from gpu.cuda import layout
from gpu.cuda.card import Card
from gpu.cuda.transfer import Buffers, Transfer
from gpu.errors import Overflow
from gpu.tasks import Scan, width

_KINDS = {"b": 0, "u": 1, "i": 2, "f": 3, "m": 4, "M": 4}  # `Kind` in scan_tile.cuh


def scan(task: Scan, card: Card, transfer: Transfer, block: int) -> None:
    plan = layout.of_scan(task)
    numbers = arithmetic(task)
    item = np.dtype(task.columns[0])
    is_float = numbers.word.kind == "f"
    nulls = block + plan.nulls if task.nullable else 0
    report = block + plan.scratch
    tree = report + layout.SCAN_REPORT_BYTES

    def launch(kernel: str, checked: bool) -> list[int]:
        card.driver.zero(report, layout.SCAN_REPORT_BYTES + 2 * plan.tree_bytes)
        lowest, highest = (0, -1) if is_float else (numbers.lowest, numbers.highest)
        words = (
            *(block + plan.items, nulls, block + plan.out, task.count),
            *(_KINDS[item.kind], item.itemsize, _KINDS[numbers.word.kind], width(task.out_dtype)),
            *(task.exclusive, task.reverse, task.op == "min", checked),
            *map(numbers.bits, (numbers.neutral, numbers.start, numbers.empty)),
            *(lowest % 2**64, highest % 2**64, report, tree, tree + plan.tree_bytes),
        )
        card.launch(kernel, plan.tiles, *words)
        return card.read_words(report, 2) if checked else [0, 0]

    if nulls:
        transfer.upload(1, nulls)
    transfer.upload_values(0, Buffers(block + plan.items, block + plan.out))

    if is_float and task.op == "prod":
        launch("scan_wide_prod", checked=False)
    elif is_float and task.op == "sum":
        # Only float64 items can add up to more than a float64 holds.
        _, non_finite = launch("scan_float_sum", checked=item.kind == "f" and item.itemsize == 8)
        if non_finite:
            launch("scan_wide_sum", checked=False)
    else:
        kernel = "scan_extreme" if task.op in ("min", "max") else f"scan_integer_{task.op}"
        overflow, _ = launch(kernel, checked=not is_float and not task.wrap)
        if overflow:
            position = ~overflow % 2**64
            raise Overflow(task.count - 1 - position if task.reverse else position)

    transfer.download(0, block + plan.out)
    if nulls:
        transfer.download(1, nulls)
