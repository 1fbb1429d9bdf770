"""Finds the runs of equal rows on the card, and from them distinct items and ranks; see runs.cu."""

from collections.abc import Sequence
from itertools import zip_longest
from math import gcd, inf
from typing import NamedTuple, get_args

from gpu.bfloat16 import float_bits
from gpu.cuda import layout
from gpu.cuda.card import Card
from gpu.cuda.items import rows_of
from gpu.cuda.pinning import PinnedArena
from gpu.cuda.radix import RadixSort
from gpu.cuda.transfer import Buffers, Rows
from gpu.cuda.tuning import RANK_TILE_BITS, Tuning
from gpu.memory.units import ceil_div
from gpu.ordering import key_order
from gpu.run import Lengths, Run
from gpu.tasks import Distinct, FindRuns, Rank, RankMethod, SortKey, width

RunTask = FindRuns | Distinct | Rank


class _Marks(NamedTuple):
    """The start of the kernels' `MarkArgs`."""

    address: int
    words: int  # of 32 bits, with one mark beyond the rows
    counts: int
    tiles: int

    def total(self, card: Card) -> int:
        return card.read_words(self.counts + 8 * self.tiles, 1)[0]


def _groups_places(task: RunTask, tuning: Tuning) -> bool:
    """Writes all over a row that outgrows the cache cost far more than radix passes that bring neighbours together."""
    return isinstance(task, Rank) and task.row_length >= tuning.repairs_from and task.count < 2**31


def _buffers(task: RunTask, tuning: Tuning) -> list[int]:
    words = ceil_div(task.count + 1, 32)
    sizes = [4 * words, 8 * (ceil_div(words, tuning.threads) + 1)]
    if not isinstance(task, FindRuns):
        sizes += [8 * (words + 1)] * (3 if isinstance(task, Rank) else 1)
    if _groups_places(task, tuning):
        sizes += [*[4 * task.count] * 2, layout.radix_scratch(1, task.count, False, 4, 4, tuning).size]
    return sizes


def working_bytes(task: RunTask, tuning: Tuning) -> int:
    return layout.addresses(0, _buffers(task, tuning))[-1]


def find_runs(task: FindRuns, run: Run, card: Card, arena: PinnedArena) -> Lengths:
    marks = _mark(task, list(map(SortKey, range(len(task.columns)))), run, card)
    card.launch("list_marks", marks.tiles, *marks, run.targets[0].address)
    return [marks.total(card)]


def distinct(task: Distinct, run: Run, card: Card, arena: PinnedArena) -> Lengths:
    marks = _mark(task, task.keys, run, card)
    indexed, columns = _index(task, marks, run, card), list[tuple[int, ...]]()
    for column, target in zip(task.returned, run.targets, strict=False):
        word = gcd(size := width(task.columns[column]), 8)
        columns.append((run.sources[column].address, target.address, word, size // word))
    for column_words, lengths in zip_longest(columns, [run.targets[-1].address] * task.counts):
        words = (*indexed, task.last, *(column_words or (0, 0, 1, 0)), lengths or 0)
        card.launch("take_runs", marks.tiles, *words)
    return [marks.total(card) - 1] * len(task.writes)


def rank(task: Rank, run: Run, card: Card, arena: PinnedArena) -> None:
    count, out = task.count, run.targets[0].address
    runs = _span(task, _mark(task, task.keys, run, card), run, card)
    positions, method = run.sources[len(task.columns) - 1].address, get_args(RankMethod).index(task.method)
    words = (*runs, *rows_of(task, run), positions, count, task.positions_in_rows, method, out)
    if not _groups_places(task, card.tuning):
        card.launch("rank_runs", card.blocks_for(count), *words, 0, 0, 0)
        return
    *_, spare_places, spare_ranks, scratch, _ = layout.addresses(run.block, _buffers(task, card.tuning))
    bits = (count - 1).bit_length()
    passes, shift = max(1, ceil_div(bits - RANK_TILE_BITS, 8)), 32 - bits
    # The result's own room is one of the sort's two sides, and the last pass leaves it free again.
    places, ranks = Buffers(out, spare_places), Buffers(out + 4 * count, spare_ranks)
    if passes % 2 == 0:
        places.swap()
        ranks.swap()
    card.launch("rank_runs", card.blocks_for(count), *words, places.current, ranks.current, shift)
    by_leading_bytes = key_order("<u4", SortKey(0, bits=(32 - 8 * passes, 32)))
    RadixSort(card, Rows(0, 1, count), places, by_leading_bytes, ranks, 4, scratch).run(number_items=False)
    if places.current == out:  # they were grouped already
        card.launch("rank_runs", card.blocks_for(count), *words, 0, 0, 0)
    else:
        blocks = ceil_div(count, 1 << RANK_TILE_BITS)
        card.launch("scatter_ranks", blocks, *words, places.current, ranks.current, shift)


def _mark(task: RunTask, keys: Sequence[SortKey], run: Run, card: Card) -> _Marks:
    address, counts, *_ = layout.addresses(run.block, _buffers(task, card.tuning))
    words = ceil_div(task.count + 1, 32)
    marks = _Marks(address, words, counts, ceil_div(words, card.tuning.threads))
    run.enter("compute")
    card.driver.zero(address, 4 * words)
    for key in keys:
        dtype = task.columns[key.column]
        word, is_float = gcd(width(dtype), 8), dtype[1] == "f"
        infinity = float_bits(inf, dtype) if is_float else 0
        column = (run.sources[key.column].address, task.count, word, width(dtype) // word, infinity, dtype[1] == "b")
        ignores_sign = key.by_magnitude and dtype[1] in "ifm"
        mask = key_order(dtype, key).mask if key.bits else 2**64 - 1
        card.launch("mark_changes", card.blocks_for(4 * words), *column, ignores_sign, mask, address)
    if isinstance(task, Rank) and task.rows > 1:
        card.launch("mark_rows", card.blocks_for(task.rows), *rows_of(task, run), address)
    card.launch("count_marks", marks.tiles, *marks, 0)
    card.launch("offset_marks", 1, *marks, 0)
    return marks


def _index(task: RunTask, marks: _Marks, run: Run, card: Card) -> tuple[int, ...]:
    """Returns the kernels' `Marks`."""
    before = layout.addresses(run.block, _buffers(task, card.tuning))[2]
    card.launch("index_marks", marks.tiles, *marks, before)
    return marks.address, marks.words, before


def _span(task: Rank, marks: _Marks, run: Run, card: Card) -> tuple[int, ...]:
    """Returns the kernels' `Runs`."""
    heads, tails = layout.addresses(run.block, _buffers(task, card.tuning))[3:5]
    runs = (*_index(task, marks, run, card), heads, tails)
    card.launch("span_marks", card.blocks_for(marks.words), *runs)
    return runs
