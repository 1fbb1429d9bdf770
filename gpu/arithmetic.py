"""The numbers that define a scan, worked out once for both back ends.

Items are widened to a 64-bit word (int64, uint64 or float64), combined, and narrowed once.
"""

from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu.bfloat16 import rounded
from gpu.tasks import Scan, ScanOp


class Arithmetic(NamedTuple):
    word: np.dtype[Any]
    neutral: int | float  # stands in for a null
    start: int | float
    empty: int | float  # what an exclusive scan shows before the first item
    lowest: int  # the range of integer results
    highest: int

    def bits(self, value: int | float) -> int:
        if self.word.kind == "f":
            return int(np.float64(value).view(np.uint64))
        return int(value) % 2**64

    def empty_as(self, dtype: str) -> NDArray[Any]:
        """Not by way of the word, which need not hold it: the greatest of no unsigned items may be negative."""
        return rounded(np.array([self.empty]), dtype)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "mM":
        return -(2**63) + 1, 2**63 - 1  # the smallest int64 is NaT
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def word_type(op: ScanOp, item: np.dtype[Any], result: np.dtype[Any]) -> np.dtype[Any]:
    if result.kind == "f":
        return np.dtype(np.float64)
    # An extreme is one of the items; a total must be able to reach the result's limits.
    model = item if op in ("min", "max") else result
    return np.dtype(np.uint64 if model.kind in "ub" else np.int64)


def arithmetic(task: Scan) -> Arithmetic:
    result = np.dtype(task.out_dtype)
    word = word_type(task.op, np.dtype(task.columns[0]), result)
    neutral: int | float
    empty: int | float
    if word.kind == "f":
        lowest = highest = 0
        # Only -0.0 leaves every float as it is, yet an empty sum reads 0.0.
        neutral = {"sum": -0.0, "prod": 1.0, "min": inf, "max": -inf}[task.op]
        empty = neutral + 0.0
    else:
        (word_low, word_high), (low, high) = integer_range(word), integer_range(result)
        lowest, highest = max(low, word_low), min(high, word_high)
        neutral = {"sum": 0, "prod": 1, "min": word_high, "max": word_low}[task.op]
        empty = {"sum": 0, "prod": 1, "min": high, "max": low}[task.op]
    if task.initial is not None:
        initial = np.uint64(task.initial).view(word).item()
        return Arithmetic(word, neutral, initial, initial, lowest, highest)
    return Arithmetic(word, neutral, neutral, empty, lowest, highest)
