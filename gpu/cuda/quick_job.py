"""A sort task on the card in the least memory: columns come and go through the quicksort's spare buffers."""

from gpu.cuda import layout
from gpu.cuda.card import Card
from gpu.cuda.quick import QuickSort
from gpu.cuda.transfer import Spare, Transfer
from gpu.ordering import key_order
from gpu.places import Generated
from gpu.tasks import Sort, width


def quick_sort(task: Sort, card: Card, transfer: Transfer, block: int) -> None:
    plan, [key] = layout.of_quick(task, card.tuning), task.keys
    keys, payload, dtype = block + plan.keys, block + plan.payload, task.columns[key.column]
    spare = Spare(block + plan.spare_keys, plan.scratch - plan.spare_keys)

    transfer.upload_through(key.column, keys, width(dtype), spare)
    if dtype[0] == ">":
        transfer.swap_bytes(keys, task.count, width(dtype))
    if task.indices:
        transfer.make(Generated("iota", f"<u{plan.payload_bytes}", period=task.row_length), payload, task.count)
    for column in task.carried:
        transfer.upload_through(column, payload, plan.payload_bytes, spare)

    QuickSort(card, plan, block, key_order(dtype, key), transfer.checkpoint).run(task.rows, task.row_length, task.kept)

    for result, returned_type in enumerate(task.results):
        if task.returned[result : result + 1] != (key.column,):
            transfer.download(result, payload, spare, task.row_length, plan.payload_bytes)
            continue
        if returned_type[0] == ">":
            transfer.swap_bytes(keys, task.count, width(dtype))
        transfer.download(result, keys, spare, task.row_length)
