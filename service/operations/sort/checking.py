"""`output=check`: where the data is first out of order. The program's one result is that index, or -1."""

from gpu.program import Program, ProgramBuilder
from gpu.tasks import Arrange, FindDisorder, Sort


def checking(sort: Sort) -> Program:
    """For what this sort reads. Its keys are whole columns."""
    build = ProgramBuilder()
    slots = [build.input() for _ in sort.reads]
    if sort.fortran:
        axes = tuple(reversed(range(len(sort.shape))))
        slots = build.add(Arrange(dtype=sort.columns[0], shape=sort.shape[::-1], axes=axes), slots)
    task = FindDisorder(
        columns=sort.columns, shape=sort.shape, axis=sort.axis, ragged_rows=sort.ragged_rows, keys=sort.keys
    )
    return build.finish(build.add(task, slots))
