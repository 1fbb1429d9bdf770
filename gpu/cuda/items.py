"""The arguments of kernels that work on slots where they lie."""

from gpu.bfloat16 import BFLOAT16
from gpu.cuda.transfer import Rows
from gpu.run import Run
from gpu.tasks import BaseRowTask, width

_KINDS = {"b": 0, "u": 1, "i": 2, "f": 3, "m": 4, "M": 4}  # `Kind` in items.cuh


def kind_of(dtype: str) -> int:
    return 5 if dtype == BFLOAT16 else _KINDS[dtype[1]]


def items(address: int, dtype: str) -> tuple[int, ...]:
    """The kernels' `Items`."""
    return address, kind_of(dtype), width(dtype), dtype[0] == ">"


def rows_of(task: BaseRowTask, run: Run) -> Rows:
    return Rows(0 if task.ragged_rows is None else run.sources[-1].address, task.rows, task.row_length)
