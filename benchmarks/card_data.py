"""Seeded inputs, made on the card."""

from collections.abc import Iterator
from typing import Any

import cupy as cp
import numpy as np


def random_keys(dtype: str, count: int, seed: int = 0) -> Any:
    """Integers over their whole range; floats normally distributed."""
    random = cp.random.default_rng(seed)
    if dtype.startswith("float"):
        return random.standard_normal(count, dtype)
    return random.integers(0, 2**32, count * np.dtype(dtype).itemsize // 4, dtype=cp.uint32).view(dtype)


def zipf_offsets(count: int) -> Any:
    """Rows whose lengths follow Zipf's law with exponent 2."""
    ends = np.cumsum(np.random.default_rng(0).zipf(2, count // 8))
    return cp.asarray(np.r_[0, ends[ends < count], count])


def awkward_keys(dtype: str, count: int) -> Iterator[tuple[str, Any]]:
    keys = random_keys(dtype, count)
    half = 4 * keys.itemsize
    yield "all equal", cp.full_like(keys, int(keys[0]))
    yield "two values", keys[keys & 1]
    yield "sorted", (ordered := cp.sort(keys))
    yield "reversed", ordered[::-1].copy()
    ranks = cp.minimum((1 - cp.random.default_rng(1).random(count)) ** -5, count - 1).astype("i8")
    yield "Zipf", keys[ranks]
    yield "low bits differ", keys[0] & -256 | keys & 255
    tails = random_keys(dtype, count, seed=1) & ((1 << half - 8) - 1)
    yield "runs of 1,000 share leading bits", keys[cp.arange(count) // 1000] ^ tails
    # Too rare for a sample to notice, so the repair is tried and gives up.
    hidden = keys.copy()
    hidden[:100] = keys[0] ^ tails[:100]
    yield "one such run among random keys", hidden
