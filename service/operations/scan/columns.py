"""One column's scan, by its type."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from service.core.errors import Problem, quote
from service.formats.arrow import layouts
from service.formats.arrow.pandas_types import holds_periods
from service.formats.spelling import as_text, naming_column
from service.operations.scan import decimals
from service.operations.scan.options import ScanOptions
from service.operations.scan.scanner import Scanner
from service.operations.scan.steps import initial_bits, result_type
from service.tables.keys import decoded, fixed_values, null_mask

types = pa.types

_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def scan_column(scanner: Scanner, name: str, column: pa.ChunkedArray) -> pa.Array:
    context, options = scanner.context, scanner.options
    if types.is_dictionary(column.type) and column.type.ordered and options.op in ("min", "max"):
        return _scan_categories(scanner, name, column)
    column = decoded(context, column)
    type, dtype = column.type, layouts.fixed_dtype(column.type)
    is_number = types.is_integer(type) or types.is_floating(type) or types.is_boolean(type)
    if not is_number:
        _check(name, type, options.op, options.out_dtype)
    nulls = null_mask(context, column)
    if types.is_decimal(type):
        answer_type, items = decimals.scan(scanner, name, column, nulls)
    else:
        item = np.dtype(dtype or bool)
        out = np.dtype(result_type(options.arithmetic, item.str, options.out_dtype)) if is_number else item
        text = options.initial if is_number else _time_initial(type, scanner)
        initial = None if text is None else initial_bits(text, options.arithmetic, item, out)
        values = fixed_values(context, column)
        answer_type = pa.from_numpy_dtype(out) if is_number else type
        items = scanner.scan(name, values, nulls, out.str, initial).items
        context.regions.release([values])
    context.memory.keep(len(column) // 2)
    result = layouts.array_of(answer_type, items, nulls.items if nulls else None)
    context.regions.release([nulls])
    return result


def _scan_categories(scanner: Scanner, name: str, column: pa.ChunkedArray) -> pa.Array:
    """In their declared order, as a sort has them."""
    options, type = scanner.options, column.type
    values = column.chunk(0).dictionary if column.num_chunks else pa.array([], type.value_type)
    if options.out_dtype:
        raise Problem("invalid_option", f"{quote(name)} has categories, and its results do too. Leave out out_dtype.")
    first = max(0, len(values) - 1) if options.op == "min" else 0
    if options.initial is not None:
        with naming_column(name):
            first = as_text(values).index(options.initial).as_py()
        if first < 0:
            raise Problem("invalid_option", f"initial={quote(options.initial)} is not a category. Give one that is.")
    indices = pa.chunked_array([chunk.indices for chunk in column.chunks], type.index_type)
    if values.null_count:
        scanner.context.memory.keep(2 * indices.nbytes)
        indices = pc.if_else(values.is_valid().take(indices), indices, None)
    totals = scan_column(scanner._replace(options=options.model_copy(update={"initial": str(first)})), name, indices)
    return pa.DictionaryArray.from_arrays(totals, values, ordered=True, safe=False)


def scanned_field(name: str, source: pa.Field, type: pa.DataType, options: ScanOptions) -> pa.Field:
    """The least or the greatest of some pandas Periods is a Period."""
    if not holds_periods(source) or options.op == "count":
        return pa.field(name, type)
    if options.op in ("sum", "prod") or options.out_dtype or options.within is not None:
        detail = f"{quote(source.name)} holds pandas Periods, of which only a running min or max can be found."
        raise Problem("unsupported_type", detail)
    extension = {key: value for key, value in (source.metadata or {}).items() if key.startswith(b"ARROW:extension:")}
    return pa.field(name, type, metadata=extension)


def _check(name: str, type: pa.DataType, op: str, out_dtype: str | None) -> None:
    is_time = types.is_temporal(type) and not types.is_interval(type)
    if not is_time and not types.is_decimal(type):
        advice = "To scan inside its lists, use within." if layouts.is_list(type) else "Choose a column of numbers."
        raise Problem("unsupported_type", f"{quote(name)} is a {type}, which cannot be scanned. {advice}")
    if op == "prod" or (op == "sum" and is_time and not types.is_duration(type)):
        raise Problem("unsupported_type", f"{quote(name)} is a {type}, which has no running {op}. Use min or max.")
    if out_dtype:
        raise Problem("invalid_option", f"{quote(name)} is a {type}, and its results are too. Leave out out_dtype.")


def _time_initial(type: pa.DataType, scanner: Scanner) -> str | None:
    """In ticks. Where not every integer is a value, the identity is the last or the first that is."""
    options = scanner.options
    if options.initial is None and types.is_time(type):
        return str(_TICKS_PER_DAY[type.unit] - 1 if options.op == "min" else 0)
    if options.initial is None and types.is_date64(type) and options.exclusive:
        return str((2**63 - 1) // _TICKS_PER_DAY["ms"] * _TICKS_PER_DAY["ms"] * (1 if options.op == "min" else -1))
    if options.initial is None or options.initial.lstrip("-").isdecimal():
        return options.initial
    try:
        if types.is_time(type):
            moment = pa.array([f"1970-01-01T{options.initial}"]).cast(pa.timestamp(type.unit))
        else:
            moment = pa.array([options.initial]).cast(type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        detail = (
            f"initial={quote(options.initial)} is not a {type}. Give it in ISO 8601, or as a whole number of its unit."
        )
        raise Problem("invalid_option", detail) from None
    return str(layouts.items_of(moment)[0])
