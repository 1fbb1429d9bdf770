"""From a sort's options and its data's schema to the task and the answer's schema."""

from msgspec.structs import replace

from gpu.tasks import INDEX, Sort, SortKey, little_endian, width
from service.errors import Problem, quote
from service.formats import records
from service.formats.schema import Column, Schema, type_name
from service.options import SortOptions
from service.rows import geometry, sliced


def sort_task(options: SortOptions, data: Schema, raw_answer: bool) -> tuple[Sort, Schema]:
    if options.output == "both" and data.form != "array":
        raise Problem("invalid_option", "output=both is for arrays. Ask for values or indices.")
    position = _key_position(options.by, data)
    _check_key(options, data.columns[position])
    rows = geometry(options, data)
    ragged = None if data.ragged is None or rows["ragged_rows"] is None else replace(data.ragged, limit=options.limit)
    columns = () if options.output == "indices" else data.columns
    if raw_answer:
        columns = tuple(replace(column, dtype=little_endian(column.dtype)) for column in columns)
    task = Sort(
        **rows,
        limit=None if ragged else options.limit,
        keys=_keys(options, data, position),
        returned=tuple(range(len(data.dtypes))) if columns else (),
        indices=options.output != "values",
        little_endian=raw_answer,
    )
    if options.algorithm == "quick":
        task = _in_place(task, options.stable)
    task, ragged = sliced(options, task, ragged)

    form = data.form
    if options.output == "both":
        columns = (replace(columns[0], name="values"),)
    if task.indices:
        columns += (Column("index" if data.form == "table" else "indices", INDEX),)
        if data.form != "table":
            form = "pairs" if options.output == "both" else "array"
    return task, Schema(form, task.result_shape, columns, ragged=ragged, records=None if task.indices else data.records)


def _keys(options: SortOptions, data: Schema, position: int) -> tuple[SortKey, ...]:
    column, nulls_first = data.columns[position], options.nulls == "first"
    key = SortKey(0, options.order == "desc", nulls_first, options.key == "abs", options.bits)
    if data.records:
        return tuple(replace(key, field=field) for field in records.key_fields(column, data.records.offsets[position]))
    first = sum(1 + earlier.nullable for earlier in data.columns[:position])
    return (*[SortKey(first + 1, descending=nulls_first)] * column.nullable, replace(key, column=first))


def _in_place(task: Sort, stable: bool) -> Sort:
    if not task.can_be_in_place:
        raise Problem(
            "invalid_option",
            "algorithm=quick takes rows of one length, and one key without nulls, "
            "with its indices or one column of numbers. Use algorithm=auto.",
        )
    if stable and task.shows_ties:
        raise Problem(
            "invalid_option", "algorithm=quick may reorder equal keys, and here it would show. Add stable=false."
        )
    return replace(task, in_place=True)


def _check_key(options: SortOptions, column: Column) -> None:
    kind, name = (
        ("text", "text") if column.words or column.dtype[1] in "SU" else (column.dtype[1], type_name(column.dtype))
    )
    if options.key and kind in ("text", "M"):
        raise Problem("invalid_option", f"key=abs needs numbers, and the keys are {name}. Leave it out.")
    if options.bits and kind != "u":
        raise Problem("invalid_option", f"bits needs unsigned keys, and these are {name}. Give an unsigned dtype.")
    if options.bits and options.bits[1] > 8 * width(column.dtype):
        raise Problem(
            "invalid_option", f"bits runs past the end of {name}. Use at most {8 * width(column.dtype)} for HI."
        )


def _key_position(by: str | None, data: Schema) -> int:
    if data.form != "table":
        if by is not None:
            raise Problem("invalid_option", "by names a table's column, and the data is no table. Leave it out.")
        return 0
    names = [column.name for column in data.columns]
    if by in names:
        return names.index(by)
    if by is None and len(names) == 1:
        return 0
    fault = "The table has several columns" if by is None else f"There is no column {quote(by)}"
    raise Problem("invalid_option", f"{fault}. Set by to one of: {', '.join(map(quote, names[:50]))}.")
