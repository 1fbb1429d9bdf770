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
    for first in range(0, ragged.rows, _ROWS_AT_ONCE):
        some = edges[first : first + _ROWS_AT_ONCE + 1]
        starts, stops = some[:-1], some[1:]
        yield starts, stops if ragged.limit is None else np.minimum(stops, starts + ragged.limit)
