"""Cuts long rows down to a few candidates for their first items; see select.cu."""

from gpu.cuda.card import Card
from gpu.cuda.layout import SELECT_RANGE_BITS, Selection
from gpu.cuda.transfer import Rows
from gpu.memory.units import ceil_div, round_up
from gpu.ordering import KeyOrder

_CHUNK_ALIGNMENT = 512  # items; a whole batch of a warp's loads


def select(
    card: Card,
    rows: Rows,
    limit: int,
    order: KeyOrder,
    plan: Selection,
    scratch: int,
    buffers: tuple[int, int, int, int],
) -> Rows:
    """`buffers` are the keys, the candidates, their positions, and the size of a position."""
    blocks = rows.number * plan.chunks // (card.tuning.threads // 32)
    chunk_items = round_up(ceil_div(rows.length, plan.chunks), _CHUNK_ALIGNMENT)
    words = (
        *(*buffers, rows.length, limit, plan.capacity, plan.chunks, chunk_items),
        *(scratch + plan.searches, scratch + plan.histograms, scratch + plan.counts, *order.words),
    )

    def launch(kernel: str, blocks: int, span: int = 0, shift: int = 0) -> None:
        card.launch(kernel, blocks, *words, span, shift, variant=(order.width, order.is_float))

    card.driver.zero(scratch, plan.counts)
    # Rounds that a row does not need return at once, which is cheaper than asking the card.
    for bits in range(8 * order.width, 0, -SELECT_RANGE_BITS):
        span, shift = (1 << bits) - 1, max(0, bits - SELECT_RANGE_BITS)
        launch("count_ranges", blocks, span, shift)
        launch("narrow_search", rows.number, span, shift)
    launch("count_selected", blocks)
    launch("offset_chunks", rows.number)
    launch("take_selected", blocks)
    return Rows(0, rows.number, plan.capacity)
