"""From a scan's options and its data's schema to the program and the answer's schema."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from gpu.arithmetic import arithmetic
from gpu.program import Program, ProgramBuilder
from gpu.tasks import INDEX, MASK, Arrange, MarkPresent, RowEnds, Scan, Take, little_endian, missing_bits
from service.core.errors import Problem
from service.formats.schema import Column, Schema, type_name
from service.operations.axes import Geometry, arranged, geometry, item_by_item, sliced
from service.operations.scan.options import ScanOptions
from service.operations.scan.steps import initial_bits, result_type, scan_task


def plan_array(options: ScanOptions, data: Schema, raw_answer: bool) -> tuple[Program, Schema]:
    [column], rows, build = data.columns, geometry(options, data), ProgramBuilder()
    if column.words and options.op != "count":
        raise Problem("unsupported_type", "Text cannot be scanned. Send numbers.")
    ragged = None if rows["ragged_rows"] is None else data.ragged
    inputs = [build.input() for _ in data.dtypes]
    edges = [build.input()] if ragged else []
    if options.op == "fill":
        task, dtype = _of_marks(_task(options, rows, INDEX), INDEX), little_endian(column.dtype)
        _check_fill(options, task, column)
        results = _add_fill(build, task, column, inputs[0], (column.dtype, inputs), edges)
    elif options.op == "count":
        task = _of_marks(_task(options, rows, MASK), MASK)
        marks = build.add(MarkPresent(dtype=column.dtype, count=task.count, nullable=column.nullable), inputs)
        results, dtype = build.add(task, marks + edges), task.out_dtype
    else:
        task = _task(options, rows, column.dtype)
        if options.output == "values":
            task, ragged = sliced(options, task, ragged)
            totals = Column(column.name, task.out_dtype, column.nullable)
            return Program.of(task), Schema("array", task.result_shape, (totals,), ragged=ragged)
        results, dtype = build.add(task, inputs + edges), task.out_dtype
    if options.output == "totals":
        return _totals(build, options, task, results, edges, Column(column.name, dtype, len(results) > 1))
    mask = results[1] if results[1:] else None
    return item_by_item(
        options, build, results[0], mask, Arrange(dtype=dtype, shape=task.full_shape), column.name, ragged
    )


def _task(options: ScanOptions, rows: Geometry, dtype: str) -> Scan:
    item, op = little_endian(dtype), options.arithmetic
    result = result_type(op, item, options.out_dtype)
    initial = None if options.initial is None else initial_bits(options.initial, op, np.dtype(item), np.dtype(result))
    return scan_task(options, rows, result, initial)


def _of_marks(task: Scan, dtype: str) -> Scan:
    return replace(task, columns=(dtype,), assembled=False)


def _check_fill(options: ScanOptions, task: Scan, column: Column) -> None:
    if column.nullable or column.dtype[1] in "fmM":
        return
    name = type_name(column.dtype)
    if options.exclusive:
        detail = f"Nothing comes before the first item, and {name} has no null. Leave out exclusive."
        raise Problem("invalid_option", detail)
    if options.output == "totals" and (task.ragged_rows is not None or not task.row_length):
        detail = f"An empty row has no latest item, and {name} has no null. Send floats, or rows of one length."
        raise Problem("invalid_option", detail)


def _add_fill(
    build: ProgramBuilder, task: Scan, column: Column, items: int, marked: tuple[str, list[int]], edges: list[int]
) -> list[int]:
    """Fills `items` where the `marked` type and slots have gaps. `task` finds the latest position that has none.

    Positions in memory rise along every axis, in C or Fortran order, so the latest is the greatest.
    """
    shared: dict[str, Any] = {"count": task.count, "nullable": column.nullable}
    marks = build.add(MarkPresent(dtype=marked[0], absent=task.count if task.reverse else -1, **shared), marked[1])
    taking = Take(dtype=column.dtype, filler=missing_bits(column.dtype), **shared)
    return build.add(taking, [items, *build.add(task, marks + edges)])


def _totals(
    build: ProgramBuilder, options: ScanOptions, task: Scan, results: list[int], edges: list[int], column: Column
) -> tuple[Program, Schema]:
    """The axis goes, as in a reduction, but a flat array leaves one item."""
    rows: dict[str, Any] = {"shape": task.full_shape, "axis": task.axis, "ragged_rows": task.ragged_rows}
    filler = missing_bits(column.dtype)
    if options.op != "fill" and (column.nullable or column.dtype[1] in "mM"):
        # A row that ends in nulls has its total further back. A total that is NaN is no gap.
        latest = Scan(**rows, columns=(INDEX,), op="min" if task.reverse else "max", out_dtype=INDEX)
        marked = (MASK, [results[1]] * 2) if column.nullable else (column.dtype, results)
        results = _add_fill(build, replace(latest, reverse=task.reverse), column, results[0], marked, edges)
    elif options.op != "fill":
        filler = int.from_bytes(arithmetic(task).empty_as(column.dtype).tobytes(), "little")
    shape = tuple(length for axis, length in enumerate(task.full_shape) if axis != (task.axis or 0)) or (task.rows,)
    outputs = []
    for slot, dtype, empty in zip(results, (column.dtype, MASK), (filler, 1), strict=False):
        [ends] = build.add(RowEnds(**rows, columns=(dtype,), first=task.reverse, filler=empty), [slot, *edges])
        outputs.append(arranged(build, ends, window := Arrange(dtype=dtype, shape=shape, cut=options.slice)))
    return build.finish(outputs), Schema("array", window.result_shape, (column,))
