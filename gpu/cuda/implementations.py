"""Every type of task that the card can do."""

from gpu.cuda import csv_rows, filling, join_chunks, json_rows, layout, quantile, runs, search, text
from gpu.cuda.arrange import arrange
from gpu.cuda.card import Card
from gpu.cuda.pinning import PinnedArena
from gpu.cuda.scan import scan
from gpu.cuda.sort import sort
from gpu.cuda.transfer import copy
from gpu.cuda.tuning import Tuning
from gpu.run import Implementation, Lengths, Run
from gpu.tasks import (
    Arrange,
    Copy,
    Distinct,
    FindCsvRows,
    FindDisorder,
    FindJsonRows,
    FindRuns,
    GatherText,
    JoinChunks,
    MarkPresent,
    Quantile,
    Rank,
    RankText,
    RowEnds,
    Scan,
    Search,
    Sort,
    Take,
    Task,
)

_BY_TYPE: dict[type, Implementation] = {
    Sort: Implementation(layout.sort_bytes, sort),
    Scan: Implementation(layout.scan_bytes, scan),
    FindRuns: Implementation(runs.working_bytes, runs.find_runs),
    Distinct: Implementation(runs.working_bytes, runs.distinct),
    Rank: Implementation(runs.working_bytes, runs.rank),
    Quantile: Implementation(quantile.working_bytes, quantile.quantile),
    FindDisorder: Implementation(search.disorder_bytes, search.find_disorder),
    Search: Implementation(search.search_bytes, search.search),
    Arrange: Implementation(lambda *_: 0, arrange),
    MarkPresent: Implementation(lambda *_: 0, filling.mark_present),
    Take: Implementation(lambda *_: 0, filling.take),
    RowEnds: Implementation(lambda *_: 0, filling.row_ends),
    FindJsonRows: Implementation(json_rows.working_bytes, json_rows.find_json_rows),
    FindCsvRows: Implementation(csv_rows.working_bytes, csv_rows.find_csv_rows),
    GatherText: Implementation(text.gather_bytes, text.gather_text),
    JoinChunks: Implementation(join_chunks.working_bytes, join_chunks.join_chunks),
    RankText: Implementation(text.rank_bytes, text.rank_text),
    Copy: Implementation(lambda *_: 0, copy),
}


def working_bytes(task: Task, tuning: Tuning) -> int:
    return _BY_TYPE[type(task)].working_bytes(task, tuning)


def run(task: Task | Copy, run: Run, card: Card, arena: PinnedArena) -> Lengths:
    lengths: Lengths = _BY_TYPE[type(task)].run(task, run, card, arena)
    return lengths
