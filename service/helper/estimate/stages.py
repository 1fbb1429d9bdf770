"""A job's memory at its fullest stage: decoding, making keys, computing or encoding."""

from typing import NamedTuple

from msgspec.structs import replace

from gpu.planning import need
from gpu.program import Program
from service.formats.interface import TextTableReader
from service.helper.allowance import granted_for, spare_bytes
from service.helper.estimate.answer import PlannedAnswer
from service.helper.estimate.cells import Cells
from service.helper.estimate.job import PlannedJob
from service.operations.table_operation import TableOperation
from service.tables import folding
from service.tables.outlook import TableOutlook
from service.workers import helper_protocol as m

_KEYING_BYTES = 56  # for each row in `TableContext.filled`
_MARGIN = 17 / 16  # for what the first rows do not show
_MOST_CARRYING = 13 / 16  # of the host budget. A job that would hold more has the host move its rows


class _Stage(NamedTuple):
    region_bytes: int
    working_bytes: int


def estimate(job: PlannedJob, operation: TableOperation) -> m.Estimate:
    """In the lean way the worker only orders the rows. A card with room carries the columns too."""
    context, cells = job.context, Cells(job)
    table = TableOutlook(context, job.rows, cells.items, cells.columns)
    lean = best = _way(job, cells, operation.largest_program(job.options, table, cells.use), carries=False)
    if context.on_card and (job.is_in_arena or not job.moves_rows):
        program = operation.largest_program(job.options, table._replace(may_carry=True), cells.use)
        if program and program != lean.program and context.fits(program):
            carrying = _way(job, cells, program, carries=True)
            body = 0 if job.message.offset is None else job.message.size
            if body + carrying.region_bytes <= _MOST_CARRYING * context.memory.budget:
                best = carrying
    if best.program and job.card_finder:
        best = replace(best, program=max(best.program, job.card_finder, key=lambda one: need(one, context.device)))
    return m.Estimate(job.rows, best, lean)


def _way(job: PlannedJob, cells: Cells, program: Program | None, carries: bool) -> m.Way:
    memory, rows, answer = job.context.memory, job.rows, PlannedAnswer(job, cells)
    folded = _folded_bytes(job, cells)
    read = job.copied_bytes + cells.region_bytes + folded
    held = read + 16 * rows * job.moves_rows  # where each row starts and stops
    inputs = _input_bytes(job, program)
    results = program.output_bytes * max(1, len(job.use.added)) if program else 0

    kept = memory.total + cells.kept_bytes
    keying = memory.in_flight(_KEYING_BYTES * min(rows, job.context.part_rows), _KEYING_BYTES * rows)
    keying = max(keying, folding.working_bytes(memory, folded))
    decoding = max(cells.working_bytes(), keying)
    left_over = min(decoding, spare_bytes(kept, job.message))  # what a pass took stays charged, unless that is much
    stages = [
        _Stage(read + _finding_bytes(job), decoding),
        _Stage(held + inputs, keying),
        _Stage(held + inputs + results, left_over),
        _Stage(held + results + answer.region_bytes(carries), max(left_over, answer.working_bytes(carries))),
    ]

    def charged(stage: _Stage) -> int:
        return granted_for(kept + stage.working_bytes, job.message)

    # The helper's own memory cannot spill, so it is given at its most. Regions make up the rest of the fullest stage.
    own, fullest = max(map(charged, stages)), max(stage.region_bytes + charged(stage) for stage in stages)
    return m.Way(program, int(fullest * _MARGIN) - own, kept, own - kept)


def _folded_bytes(job: PlannedJob, cells: Cells) -> int:
    """Text keys that are rewritten before they are compared. Each run of digits gains two bytes in a natural one."""
    if not job.options.folding:
        return 0
    size = sum(cells.columns[at].size + 8 * cells.items for at in cells.use.computed if cells.columns[at].is_text)
    return size * 3 // 2 if job.options.folding == "natural" else size


def _finding_bytes(job: PlannedJob) -> int:
    """The bounds of a text's rows and cells."""
    if isinstance(job.reader, TextTableReader) and (job.moves_rows or job.reader.reads_columns):
        finder = job.reader.finder(job.read)
        return sum(slot.size for slot in finder.writes) * 9 // 8 if finder else 8 * job.rows
    return 0


def _input_bytes(job: PlannedJob, program: Program | None) -> int:
    """The worker reads columns where they lie, if that is the arena. It then needs only keys and their nulls."""
    if job.reader.is_view and not job.is_in_arena:
        return sum(slot.size for slot in program.slots[: program.inputs]) if program else 0
    return 9 * len(job.keys) * job.rows
