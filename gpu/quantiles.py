"""The arithmetic of quantiles, which is NumPy's to the last bit. `quantile.cu` does the same on the card.

It differs only where NumPy is wrong: the gap between two integers never overflows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.bfloat16 import values_of
from gpu.tasks import Quantile, missing_bits, width

Array = NDArray[Any]


def missing(task: Quantile) -> Array:
    """The result of a row that has no values, or that has a NaN."""
    dtype = task.writes[0].dtype
    return np.array(missing_bits(dtype), f"<u{width(dtype)}").view(dtype)


def refuses_empty_rows(task: Quantile) -> bool:
    return len(task.writes) == 1 and task.writes[0].dtype[1] in "biu"


def positions(task: Quantile, counts: Array | int, q: Array) -> tuple[Array, Array, Array]:
    """In sorted rows of `counts` values: the two items that a quantile lies between, and how far along."""
    index = (counts - 1) * q
    low = {"higher": np.ceil, "nearest": np.rint}.get(task.method, np.floor)(index).astype(np.int64)
    share = index - low if task.method == "linear" else 0.5 * (index > low)
    return low, np.minimum(low + 1, counts - 1) if task.interpolates else low, share


def quantiles(task: Quantile, counts: Array | int, q: Array, item_at: Callable[[Array], Array]) -> Array:
    """One for each of `q`. No row is empty."""

    def value_at(along: Array) -> Array:
        return values_of(item_at(along), task.columns[0])

    low, high, share = positions(task, counts, q)
    with np.errstate(all="ignore"):
        results = _between(value_at(low), value_at(high), share) if task.interpolates else item_at(low)
    if task.columns[0][1] == "f":
        results[np.isnan(value_at(np.broadcast_to(counts - 1, q.shape)))] = missing(task)
    return results


def _between(low: Array, high: Array, share: Array) -> Array:
    from_high = share >= 0.5
    gap = high - low if low.dtype.kind == "f" else high.astype(np.uint64) - low.astype(np.uint64)
    part = gap * np.where(from_high, 1 - share, share)
    if low.dtype.kind in "mM":
        units = part.astype(np.uint64)
        return np.where(from_high, high.view(np.uint64) - units, low.view(np.uint64) + units).view(low.dtype)
    return np.where(from_high, high - part, low + part)
