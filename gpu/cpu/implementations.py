"""Every type of task that NumPy can do."""

import numpy as np

from gpu.cpu import csv_rows, filling, footprint, gather_text, join_chunks, json_rows, rank_text
from gpu.cpu.arrange import arrange
from gpu.cpu.quantile import quantile
from gpu.cpu.runs import distinct, find_runs, rank
from gpu.cpu.scan import scan
from gpu.cpu.search import find_disorder, search
from gpu.cpu.sort import sort
from gpu.run import Implementation, Lengths, Run
from gpu.storage import Storage
from gpu.tasks import (
    Arrange,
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
    Sort: Implementation(footprint.of_sort, sort),
    Scan: Implementation(footprint.of_rows, scan),
    FindRuns: Implementation(footprint.of_chunks, find_runs),
    Distinct: Implementation(footprint.of_chunks, distinct),
    Rank: Implementation(footprint.of_chunks, rank),
    Quantile: Implementation(footprint.of_chunks, quantile),
    FindDisorder: Implementation(footprint.of_chunks, find_disorder),
    Search: Implementation(footprint.of_chunks, search),
    Arrange: Implementation(footprint.of_chunks, arrange),
    MarkPresent: Implementation(footprint.of_chunks, filling.mark_present),
    Take: Implementation(footprint.of_chunks, filling.take),
    RowEnds: Implementation(footprint.of_chunks, filling.row_ends),
    FindJsonRows: Implementation(json_rows.working_bytes, json_rows.find_json_rows),
    FindCsvRows: Implementation(csv_rows.working_bytes, csv_rows.find_csv_rows),
    GatherText: Implementation(gather_text.working_bytes, gather_text.gather_text),
    JoinChunks: Implementation(join_chunks.working_bytes, join_chunks.join_chunks),
    RankText: Implementation(rank_text.working_bytes, rank_text.rank_text),
}


def working_bytes(task: Task) -> int:
    return _BY_TYPE[type(task)].working_bytes(task)


def run(task: Task, run: Run, storage: Storage) -> Lengths:
    with np.errstate(all="ignore"):  # infinities and NaNs are answers here
        lengths: Lengths = _BY_TYPE[type(task)].run(task, run, storage)
    return lengths
