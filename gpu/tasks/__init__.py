"""What one step of a program computes, apart from where its data lies.

A task reads some slots and writes others. Types are NumPy's `dtype.str`, or `gpu.bfloat16.BFLOAT16`.
Tasks are hashable, so what is derived from them can be cached.
"""

from gpu.tasks.base import BYTE, INDEX, MASK, RANK, BaseRowTask, Copy, Slot, bits_of, little_endian, missing_bits, width
from gpu.tasks.filling import MarkPresent, RowEnds, Take
from gpu.tasks.ordered import (
    Arrange,
    Distinct,
    FindDisorder,
    FindRuns,
    Quantile,
    QuantileMethod,
    Rank,
    RankMethod,
    Search,
    StridedTask,
)
from gpu.tasks.rows import Carry, Scan, ScanOp, Sort, SortKey
from gpu.tasks.text import DEEPEST_RECORD, NAME_SLOTS, VIEW, FindCsvRows, FindJsonRows, GatherText, JoinChunks, RankText

RowTask = Sort | Scan
TextTask = GatherText | RankText
OrderedTask = FindRuns | Distinct | Rank | Quantile | FindDisorder | Search | Arrange
Task = RowTask | OrderedTask | TextTask | FindCsvRows | FindJsonRows | JoinChunks | MarkPresent | Take | RowEnds

__all__ = [
    "BYTE", "DEEPEST_RECORD", "INDEX", "MASK", "NAME_SLOTS", "RANK", "VIEW", "Arrange", "BaseRowTask", "Carry", "Copy",
    "Distinct", "FindCsvRows", "FindDisorder", "FindJsonRows", "FindRuns", "GatherText", "JoinChunks", "MarkPresent",
    "Quantile", "QuantileMethod", "Rank", "RankMethod", "RankText", "RowEnds", "RowTask", "Scan", "ScanOp", "Search",
    "Slot", "Sort", "SortKey", "StridedTask", "Take", "Task", "TextTask", "bits_of", "little_endian", "missing_bits",
    "width",
]  # fmt: skip
