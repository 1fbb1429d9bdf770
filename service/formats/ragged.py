"""The boundaries of ragged rows, in the arena."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from service.formats.schema import Ragged

_ROWS_AT_ONCE = 1 << 14


def boundaries(arena: memoryview, offset: int, ragged: Ragged) -> NDArray[np.int64]:
    return np.frombuffer(arena, np.int64, ragged.rows + 1, offset)


def shown_rows(edges: NDArray[np.int64], ragged: Ragged) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Where the part of each row that the answer shows starts and stops, some rows at a time."""
    window = ragged.shown.as_slice
    all_starts, all_stops = edges[:-1][window], edges[1:][window]
    for first in range(0, all_starts.size, _ROWS_AT_ONCE):
        starts, stops = all_starts[first : first + _ROWS_AT_ONCE], all_stops[first : first + _ROWS_AT_ONCE]
        yield starts, stops if ragged.limit is None else np.minimum(stops, starts + ragged.limit)
