"""From a sort's options and its data's schema to the program and the answer's schema."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpu.program import Program
from gpu.tasks import INDEX, Sort, SortKey, little_endian, width
from service.core.errors import Problem
from service.formats.numpy import records
from service.formats.schema import FOLDED_BITS, Column, Schema
from service.operations.axes import geometry, sliced
from service.operations.key_options import key_type_name
from service.operations.sort.checking import checking
from service.operations.sort.options import SortOptions
from service.operations.sort.steps import sort_key, with_algorithm
from service.tables.column_names import find_keys


def plan_array(options: SortOptions, data: Schema, raw_answer: bool) -> tuple[Program, Schema]:
    if options.output == "both" and data.form != "array":
        raise Problem("invalid_option", "output=both is for arrays. Ask for values or indices.")
    rows = geometry(options, data)
    ragged = None if data.ragged is None or rows["ragged_rows"] is None else replace(data.ragged, limit=options.limit)
    columns = () if options.output == "indices" else data.columns
    if raw_answer:
        columns = tuple(replace(column, dtype=little_endian(column.dtype)) for column in columns)
    task = Sort(
        **rows,
        limit=None if ragged else options.limit,
        keys=tuple(_keys(options, data)),
        returned=tuple(range(len(data.dtypes))) if columns else (),
        indices=options.output != "values",
        little_endian=raw_answer,
    )
    if options.output == "check":
        return checking(task), Schema("array", (1,), (Column("index", INDEX),))
    task, ragged = sliced(options, with_algorithm(task, options), ragged)

    form = data.form
    if options.output == "both":
        columns = (replace(columns[0], name="values"),)
    if task.indices:
        columns += (Column("index" if data.form == "table" else "indices", INDEX),)
        if data.form != "table":
            form = "pairs" if options.output == "both" else "array"
    kept_records = None if task.indices else data.records
    return Program.of(task), Schema(form, task.result_shape, columns, ragged=ragged, records=kept_records)


def _keys(options: SortOptions, data: Schema) -> Iterator[SortKey]:
    names = [column.name for column in data.columns]
    for place, position in enumerate(find_keys("by", options.by, names) if data.records else [0]):
        column = data.columns[position]
        _check_key(options, column)
        key = sort_key(options, place)
        if options.folding:
            key = replace(key, bits=FOLDED_BITS)
        if column.nullable:
            yield SortKey(1, descending=key.nulls_first)
        fields = records.key_fields(column, data.records.offsets[position]) if data.records else [None]
        yield from (replace(key, field=field) for field in fields)


def _check_key(options: SortOptions, column: Column) -> None:
    options.check_key(column)
    name = key_type_name(column)
    if options.bits and (column.words or column.dtype[1] != "u"):
        raise Problem("invalid_option", f"bits needs unsigned keys, and these are {name}. Give an unsigned dtype.")
    if options.bits and options.bits[1] > 8 * width(column.dtype):
        raise Problem(
            "invalid_option", f"bits runs past the end of {name}. Use at most {8 * width(column.dtype)} for HI."
        )
