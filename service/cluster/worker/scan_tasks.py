"""The tasks of a scan: a part's total, and then its results, given the total of all before it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu.arithmetic import integer_range
from service.cluster.dask_setup import TaskFailed
from service.cluster.parts import Layout, Part
from service.cluster.worker import blocks, reading, steps
from service.options import ScanOptions
from service.tables import layouts
from service.tables.messages import OfPart


class Total(NamedTuple):
    """A scan's last result: a float, or a whole number of ticks or of a decimal's last place."""

    value: int | float
    first_row: int  # in the scan's direction, the first that is not null
    limits: tuple[int, int] = (0, 0)  # of a whole number's type
    scale: int | None = None  # of a decimal

    @property
    def text(self) -> str:
        """As `initial` takes it."""
        return repr(self.value) if self.scale is None else f"{self.value}E{-self.scale}"


def find_total(options: ScanOptions, layout: Layout, part: Part) -> Total | None:
    """Of the options' one column. None if it has only nulls."""
    rows = blocks.opened(steps.answer(options, reading.data_of(part, layout, options.spill)))
    if isinstance(rows, np.ndarray):
        is_valid = ~np.isnat(rows) if rows.dtype.kind in "mM" else np.ones(rows.size, bool)
    else:
        is_valid = rows.columns[-1].is_valid().to_numpy()
    if not is_valid.any():
        return None
    first, last = int(is_valid.argmax()), is_valid.size - 1 - int(is_valid[::-1].argmax())
    first, last = (last, first) if options.reverse else (first, last)
    if isinstance(rows, np.ndarray):
        return _total(rows[last : last + 1], first)
    result = rows.columns[-1].slice(last, 1).combine_chunks()
    if not pa.types.is_decimal(type := result.type):
        return _total(layouts.items_of(result), first)
    units, most = int.from_bytes(layouts.items_of(result).tobytes(), "little", signed=True), 10**type.precision - 1
    return Total(units, first, (-most, most), type.scale)


def own_total(options: ScanOptions, layout: Layout, part: Part) -> Total | bool | None:
    """False if it overflows, which it may not do after the parts before it."""
    try:
        return find_total(options, layout, part)
    except TaskFailed as failure:
        if failure.problem().code != "overflow":
            raise
        return False


def _total(result: np.ndarray[Any, Any], first_row: int) -> Total:
    if result.dtype.kind == "f":
        return Total(float(result[0]), first_row)
    number = result.view(np.int64) if result.dtype.kind in "mM" else result
    return Total(int(number[0]), first_row, integer_range(result.dtype))


def write_scanned(
    options: ScanOptions, layout: Layout, part: Part, initials: tuple[str | None, ...]
) -> tuple[int, int]:
    """`initials` has one for each column."""
    own = options.model_copy(update={"initial": initials[0]})
    return steps.write(own, reading.data_of(part, layout, options.spill), OfPart(layout.codec, initials))
