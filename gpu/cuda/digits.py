"""Which passes a radix sort needs, from what a survey and a sample of its keys show."""

from math import inf

import numpy as np
from numpy.typing import NDArray

# Ranking within runs costs about as much as one more pass when an item ties with this many others.
_MOST_TIES_PER_ITEM = 3
# The repair is a pass too. With fewer skipped than this, a failed one would cost more than a good one saves.
_FEWEST_SKIPPED = 3


def live_digits(differing: int, width: int) -> list[int]:
    """Least significant first."""
    return [digit for digit in range(width) if differing >> 8 * digit & 0xFF]


def gains_from_rebasing(live: list[int], lowest: int, highest: int) -> bool:
    """Small numbers on both sides of zero differ in every digit, until the lowest is subtracted."""
    return len(live) >= ((highest - lowest).bit_length() + 7) // 8 + 2


def ties_by_digit(sample: NDArray[np.uint64], count: int) -> list[float]:
    """With how many other keys one would tie, if sorted from each digit up. `sample` is sorted codes."""
    if not sample.size:
        return [inf] * 8
    gaps = sample[1:] ^ sample[:-1]
    equal = gaps.size - int(np.count_nonzero(gaps))  # these are in order as they are
    sampled_pairs_per_tie = sample.size**2 / (2 * count)
    return [(int(np.count_nonzero(gaps < 1 << 8 * digit)) - equal) / sampled_pairs_per_tie for digit in range(8)]


def leading_digits(live: list[int], ties: list[float]) -> list[int]:
    """The fewest top digits that leave only short runs of ties."""
    for skipped in range(len(live) - 1, _FEWEST_SKIPPED - 1, -1):
        if ties[live[skipped]] <= _MOST_TIES_PER_ITEM:
            return live[skipped:]
    return live
