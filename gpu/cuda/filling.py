"""See filling.cu."""

from gpu.cuda.card import Card
from gpu.cuda.items import items, rows_of
from gpu.cuda.pinning import PinnedArena
from gpu.run import Run
from gpu.tasks import MarkPresent, RowEnds, Take


def mark_present(task: MarkPresent, run: Run, card: Card, arena: PinnedArena) -> None:
    column, nulls = items(run.sources[0].address, task.dtype), run.sources[1].address if task.nullable else 0
    marks = task.absent is not None, (task.absent or 0) % 2**64, run.targets[0].address
    run.enter("compute")
    card.launch("mark_present", card.blocks_for(task.count), *column, nulls, task.count, *marks)


def take(task: Take, run: Run, card: Card, arena: PinnedArena) -> None:
    column, positions = items(run.sources[0].address, task.dtype), run.sources[1].address
    targets = run.targets[0].address, run.targets[1].address if task.nullable else 0
    run.enter("compute")
    card.launch("take_items", card.blocks_for(task.count), *column, task.count, positions, task.filler, *targets)


def row_ends(task: RowEnds, run: Run, card: Card, arena: PinnedArena) -> None:
    rows = (*items(run.sources[0].address, task.columns[0]), *rows_of(task, run), task.stride)
    run.enter("compute")
    card.launch("take_row_ends", card.blocks_for(task.rows), *rows, task.first, task.filler, run.targets[0].address)
