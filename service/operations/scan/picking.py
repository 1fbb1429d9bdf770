"""The scans of a table that count rows or pick among them, for columns of any type: count, fill and totals."""

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from gpu.program import Program, ProgramBuilder
from gpu.tasks import INDEX, MASK, Distinct
from gpu.window import Window
from service.core.errors import Problem, quote
from service.formats.arrow import layouts
from service.operations.scan.scanner import Scanner
from service.operations.scan.steps import initial_bits, result_type
from service.operations.table_keys import Sorting
from service.tables.gather import Picker
from service.tables.keys import decoded
from service.tables.regions import WorkerColumn
from service.tables.table import Table

_NONE = -1


def counted(scanner: Scanner, name: str, column: pa.ChunkedArray) -> pa.Array:
    context, options, item = scanner.context, scanner.options, np.dtype(bool)
    out = np.dtype(result_type("sum", item.str, options.out_dtype))
    initial = None if options.initial is None else initial_bits(options.initial, "sum", item, out)
    present = context.filled(MASK, decoded(context, column), lambda part: ~layouts.nulls_of(part))
    counts = scanner.scan(name, present, None, out.str, initial)
    context.regions.release([present])
    return layouts.array_of(pa.from_numpy_dtype(out), counts.items)


def filled(scanner: Scanner, table: Table, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type.num_fields:
        raise Problem(
            "unsupported_type", f"{quote(name)} is a {column.type}, which is not flat. Choose another column."
        )
    rows = latest_rows(scanner, name, decoded(scanner.context, column), skips_nan=True)
    result = picked(table, column, rows.items)
    scanner.context.regions.release([rows])
    return result


def latest_rows(scanner: Scanner, name: str, column: pa.ChunkedArray, skips_nan: bool) -> WorkerColumn:
    """For each row, the last so far that has a value, or -1. That is a running maximum of the rows' turns."""
    context, count, reverse = scanner.context, scanner.items, scanner.options.reverse
    missing = context.filled(MASK, column, lambda part: layouts.items_of(part.is_null(nan_is_null=skips_nan)))
    order = None
    if scanner.keys.ordered:
        task, columns, _ = scanner.keys.sorting(count)
        [order] = context.compute(replace(task, indices=True), columns)
    turns = context.regions.column(INDEX, count)

    def take_turns(start: int, stop: int) -> None:
        places = np.arange(start, stop)
        rows = order.items[start:stop] if order else places
        turns.items[rows] = np.where(missing.items[rows], _NONE, count - 1 - places if reverse else places)

    context.in_parts(take_turns, count, 48)
    greatest = scanner._replace(options=scanner.options.model_copy(update={"op": "max"}))
    latest = greatest.scan(name, turns, None, INDEX, _NONE % 2**64)

    def to_rows(start: int, stop: int) -> None:
        own = latest.items[start:stop]
        places = (count - 1 - own if reverse else own).clip(0, count - 1)
        own[:] = np.where(own == _NONE, _NONE, order.items[places] if order else places)

    context.in_parts(to_rows, count, 48)
    context.regions.release([missing, order, turns])
    return latest


def picked(table: Table, column: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.ChunkedArray:
    """With a null for -1."""
    context, type = table.context, layouts.takeable(column.type)
    if not len(column):
        return pa.chunked_array([pa.nulls(rows.size, column.type)])
    column = table.store.in_few_chunks(column)

    def widest(start: int, stop: int) -> int:
        return max(int(np.max(layouts.row_bytes(chunk, False), initial=0)) for chunk in column[start:stop].chunks)

    # One long value may fill every row.
    row_bytes = 32 + max(context.in_parts(widest, len(column), 32))
    step = max(1, min(context.part_rows, 64 * context.part_rows // row_bytes))

    def pick(start: int) -> pa.Array:
        own = rows[start : start + step]
        is_none = own == _NONE
        found = Picker(own[~is_none]).take(column)
        return layouts.take(found, layouts.array_of(pa.int64(), np.cumsum(~is_none) - 1 + is_none, is_none))

    pieces = context.memory.map(pick, range(0, rows.size, step), 4 * step * row_bytes)
    return table.store.joined(pieces, type, column.nbytes * rows.size // len(column))


def last_rows(scanner: Scanner) -> NDArray[np.int64]:
    """The row at which each group's scan ends, with the groups in ascending order. -1 if there is no group or row."""
    sorting, reverse = scanner.keys.sorting(scanner.items), scanner.options.reverse
    if not scanner.items:
        return np.full(0 if sorting.group_columns else 1, _NONE)
    if not sorting.columns:
        return np.array([0 if reverse else scanner.items - 1])
    if sorting.group_columns:
        return scanner.context.run(_ends_of_groups(sorting, reverse), sorting.columns)[0].items
    task = replace(sorting.task, indices=True, window=Window(0 if reverse else scanner.items - 1, 1))
    return scanner.context.compute(task, sorting.columns)[0].items


def _ends_of_groups(sorting: Sorting, reverse: bool) -> Program:
    build, (task, columns, groups) = ProgramBuilder(), sorting
    task = replace(task, returned=tuple(range(groups)), indices=True)
    keys = tuple(key for key in task.keys if key.column < groups)
    ends = Distinct(columns=task.results, shape=task.shape, keys=keys, returned=(groups,), last=not reverse)
    return build.finish(build.add(ends, build.add(task, [build.input() for _ in columns])))
