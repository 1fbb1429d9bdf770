"""What the budgets need to know of a job, or of one program of a table's job."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gpu.memory.units import ceil_div
from gpu.program import Program
from gpu.tasks import RowTask

# Items in a file or a body need not come into memory whole.
Origin = Literal["memory", "file", "body", "generated"]


class Demand(NamedTuple):
    program: Program
    items: int  # or rows
    spill: bool | None  # by default the server's setting
    host_bytes: int  # if it runs whole
    resized: Callable[[int], "Demand"]  # to about this many items
    streams: bool = False  # it runs in pieces even without `spill`
    only_reads: bool = False  # the worker copies on the host, and from a file only what is wanted
    in_files: bool = False  # some of its columns are in files already, so it must go through disk

    # The parts of `host_bytes` that could be on disk instead.
    origin: Origin = "memory"
    data_bytes: int = 0
    second_file_bytes: int = 0  # of a second input that is in a file
    result_bytes: int = 0
    answer_can_be_a_file: bool = False
    answer_copies: int = 1  # in the disk budget

    def in_memory(self) -> "Demand":
        """The same, once its data and the room for its answer are in memory and must stay there."""
        return self._replace(origin="memory", answer_can_be_a_file=False)


def of_program(program: Program, spill: bool | None, held_bytes: int, in_files: bool) -> Demand:
    """One program of a table's job, whose memory is taken to grow in step with its rows."""
    rows = next((task.count for task in program.tasks if isinstance(task, RowTask)), program.slots[0].length)

    def resized(count: int) -> Demand:
        return of_program(scaled(program, count, rows), spill, ceil_div(held_bytes * count, max(1, rows)), in_files)

    return Demand(program, rows, spill, held_bytes, resized, in_files=in_files)


def scaled(program: Program, count: int, rows: int) -> Program:
    """For a table of `count` rows in place of `rows`."""
    return program.with_tasks(lambda task: task.scaled(count, max(1, rows)))
