"""A scan's steps, its type and its starting value, for arrays and tables alike."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from gpu.arithmetic import integer_range, word_type
from gpu.program import Program, ProgramBuilder
from gpu.tasks import INDEX, FindRuns, Scan, ScanOp, Sort, SortKey
from service.core.errors import Problem, quote
from service.formats.json.array_values import to_column
from service.formats.schema import type_name
from service.operations.axes import Geometry
from service.operations.scan.options import ScanOptions


def scan_task(options: ScanOptions, rows: Geometry, out_dtype: str, initial: int | None) -> Scan:
    return Scan(
        **rows,
        op=options.arithmetic,
        out_dtype=out_dtype,
        exclusive=options.exclusive,
        reverse=options.reverse,
        wrap=options.overflow == "wrap",
        initial=initial,
    )


def in_groups(scan: Scan, grouping: Sort, group_columns: int) -> Program:
    """Sorts the rows, scans each run of the first `group_columns` as a ragged row, and sorts the results back.

    Its inputs are the columns of `grouping`, and then those of the scan.
    """
    build, columns, count = ProgramBuilder(), grouping.columns + scan.columns, scan.count
    returned = (*range(group_columns), *range(len(grouping.columns), len(columns)))
    together = replace(grouping, columns=columns, returned=returned, indices=True)
    *grouped, order = build.add(together, [build.input() for _ in columns])
    keys, values = grouped[:group_columns], grouped[group_columns:]
    if keys:
        values += build.add(FindRuns(columns=columns[:group_columns], count=count), keys)
    totals, *_ = build.add(replace(scan, ragged_rows=count if keys else None), values, is_main=True)
    back = Sort(
        columns=(INDEX, scan.out_dtype), shape=(count,), keys=(SortKey(0),), returned=(1,), may_be_in_place=True
    )
    return build.finish(build.add(back, [order, totals]))


def result_type(op: ScanOp, item: str, asked: str | None) -> str:
    kind, name = item[1], type_name(item)
    if (kind == "M" and op == "sum") or (kind in "mM" and op == "prod"):
        raise Problem("unsupported_type", f"A {op} of {name} has no meaning. Use min or max.")
    usual = item
    if op in ("sum", "prod") and kind in "biu":
        usual = "<u8" if kind == "u" else INDEX
    if asked is None or asked == usual:
        return usual
    if asked[1] not in {"b": "iuf", "i": "iuf", "u": "iuf", "f": "f"}.get(kind, ""):
        detail = f"A {op} of {name} cannot be given as {type_name(asked)}. Leave out out_dtype for {type_name(usual)}."
        raise Problem("invalid_option", detail)
    return asked


def initial_bits(text: str, op: ScanOp, item: np.dtype[Any], result: np.dtype[Any]) -> int:
    """The bits of the starting word."""
    word = word_type(op, item, result)
    unfit = Problem("invalid_option", f"initial={quote(text)} is not a value of {result.name}. Give one that is.")
    try:
        if word.kind == "f":
            return int(np.float64(float(text)).view(np.uint64))
        number = _parse_number(text)
        value = int(
            to_column("initial", [number], result.str).values.astype(object if result.kind == "u" else np.int64)[0]
        )
    except (ValueError, Problem):
        raise unfit from None
    if not all(low <= value <= high for low, high in map(integer_range, (word, result))):
        raise unfit
    return value % 2**64


def _parse_number(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text  # perhaps a date
