import numpy as np

from gpu.bfloat16 import values_of
from gpu.cpu.columns import chunks, read, write
from gpu.cpu.quantile import row_extents
from gpu.run import Run
from gpu.storage import Storage
from gpu.tasks import INDEX, MASK, MarkPresent, RowEnds, Take, bits_of, width


def mark_present(task: MarkPresent, run: Run, storage: Storage) -> None:
    for part in chunks(0, task.count, run):
        items = values_of(read(storage, run.sources[0], task.dtype, part), task.dtype)
        may_be_absent = items.dtype.kind in "mM" or task.absent is not None
        is_present = items == items if may_be_absent else np.ones(items.size, bool)
        if task.nullable:
            is_present &= ~read(storage, run.sources[1], MASK, part)
        marks = is_present if task.absent is None else np.where(is_present, np.r_[part], task.absent)
        write(storage, run.targets[0], part.start, marks)


def take(task: Take, run: Run, storage: Storage) -> None:
    items = storage.view(run.sources[0], bits_of(np.dtype(task.dtype)).str, task.count)
    for part in chunks(0, task.count, run):
        positions = read(storage, run.sources[1], INDEX, part)
        is_outside = (positions < 0) | (positions >= task.count)
        taken = items[positions.clip(0, task.count - 1)].astype(f"<u{width(task.dtype)}")
        taken[is_outside] = task.filler
        write(storage, run.targets[0], part.start, taken)
        if task.nullable:
            write(storage, run.targets[1], part.start, is_outside)


def row_ends(task: RowEnds, run: Run, storage: Storage) -> None:
    bits = bits_of(np.dtype(task.columns[0]))
    items = storage.view(run.sources[0], bits.str, task.count)
    edges = None if task.ragged_rows is None else storage.view(run.sources[1], *task.reads[1])
    for part in chunks(0, task.rows, run):
        firsts, lengths = row_extents(task, np.r_[part], edges)
        ends, has_items = np.full(firsts.size, task.filler, bits), lengths > 0
        ends[has_items] = items[(firsts if task.first else firsts + (lengths - 1) * task.stride)[has_items]]
        write(storage, run.targets[0], part.start, ends)
