"""A sort task on the card: the keys from least to most significant, then the other columns."""

from math import gcd

from gpu.cuda import layout
from gpu.cuda.card import Card
from gpu.cuda.radix import RadixSort
from gpu.cuda.transfer import Buffers, Transfer
from gpu.ordering import key_order
from gpu.tasks import Sort, width


def sort(task: Sort, card: Card, transfer: Transfer, block: int) -> None:
    plan = layout.of_sort(task, card.tuning)
    count = task.count
    keys = Buffers(block + plan.keys[0], block + plan.keys[1])
    payload = Buffers(block + plan.payload[0], block + plan.payload[1])

    def gather(column: int) -> None:
        size = width(task.columns[column])
        word = gcd(size, 8)
        words = (keys.current, keys.spare, payload.current, plan.payload_bytes, count, word, size // word)
        card.launch("gather", card.blocks_for(count), *words)
        keys.swap()

    if plan.carried is not None:
        transfer.upload(plan.carried, payload.current)
    for done, key in enumerate(reversed(task.keys)):
        transfer.upload_values(key.column, keys)
        if done:
            gather(key.column)
        order = key_order(task.columns[key.column], key)
        radix = RadixSort(card, count, keys, order, payload, plan.payload_bytes, block + plan.scratch)
        radix.run(number_items=not done and plan.carried is None)

    # The leading key goes first, since the other columns need its buffers.
    leading = task.keys[0].column
    for result, column in sorted(enumerate(task.returned), key=lambda pair: pair[1] != leading):
        if column == plan.carried:
            transfer.download(result, payload.current)
            continue
        if column != leading:
            transfer.upload(column, keys.current)
            transfer.enter("compute")
            gather(column)
        elif task.results[result][0] == ">":
            transfer.swap_bytes(keys.current, width(task.columns[column]))
        transfer.download(result, keys.current)

    if task.indices:
        positions = payload.current
        if plan.payload_bytes == 4:
            transfer.enter("compute")
            positions = block + plan.keys[0]
            card.launch("widen", card.blocks_for(count), payload.current, positions, count)
        transfer.download(len(task.returned), positions)
