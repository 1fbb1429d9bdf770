"""A table's sort. The worker orders the keys, and moves what other columns it can: see carrier.py."""

from functools import partial

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from gpu.program import Program, ProgramBuilder
from gpu.tasks import FindRuns, Sort, SortKey
from gpu.window import Window
from service.core.errors import Problem, quote
from service.formats.arrow import layouts
from service.operations.lists import Lists
from service.operations.sort.carrier import Carrier, carrying, is_worth_carrying
from service.operations.sort.checking import checking
from service.operations.sort.options import SortOptions
from service.operations.sort.steps import not_for_the_quicksort, with_algorithm
from service.operations.table_keys import RowKeys, ordered_keys
from service.operations.table_operation import ColumnUse, TableResult
from service.tables import groups
from service.tables.context import TableContext
from service.tables.derived import with_derivations
from service.tables.gather import AnswerColumn, Picker
from service.tables.keys import Key, make_key, position_in
from service.tables.outlook import TableOutlook
from service.tables.regions import WorkerColumn
from service.tables.table import Table


def columns(options: SortOptions, names: list[str]) -> ColumnUse:
    asks_for_types = options.key or options.bits or options.within is not None or options.algorithm == "quick"
    use = ColumnUse.of(options, names, "by")._replace(only_compares=not asks_for_types)
    return use._replace(returned=[], added=["index"]) if options.output in ("indices", "check") else use


def largest_program(options: SortOptions, table: TableOutlook, use: ColumnUse) -> Program:
    if options.output == "check":
        sorting = RowKeys.planned(table, use.groups, use.computed).sorting(table.rows)
        return with_derivations(checking(sorting.task), sorting.columns)[0]
    compared, columns = use.groups + use.computed, list[WorkerColumn]()
    are_keys = bool(use.returned) and {*use.returned} <= {*compared} and options.within is None
    whole = use.computed if options.limit is None and not options.key else []
    keys = {
        at: table.key(at, not are_keys or bool(table.columns[at].sample.null_count), at in whole) for at in compared
    }
    sort_keys = tuple(part for key in keys.values() for part in key.sort_keys(columns, SortKey(0)))
    task = Sort(columns=tuple(column.dtype for column in columns), shape=(table.items,), keys=sort_keys, returned=())
    if options.within is not None:
        return with_derivations(Program.of(replace(task, ragged_rows=table.rows, indices=True)), columns)[0]
    if use.groups and options.limit is not None:
        return with_derivations(_in_groups(task, [keys[at] for at in use.groups], columns, options), columns)[0]
    task, cargo = _cut(task, options), []
    if (are_keys and all(keys[at].is_the_column for at in use.returned)) or (
        table.may_carry and is_worth_carrying(task)
    ):
        cargo = list(filter(None, (table.cargo(at, keys.get(at), task.result_count) for at in use.returned)))
    needs_order = len(cargo) < max(1, len(use.returned))
    return carrying(task, columns, cargo, needs_order, partial(_as_planned, options=options))[0]


def _as_planned(task: Sort, options: SortOptions) -> Sort:
    """A plan supposes nulls, which the quicksort would refuse."""
    return task if options.algorithm == "quick" and not task.can_be_in_place else with_algorithm(task, options)


def run(options: SortOptions, table: Table, use: ColumnUse, part: object) -> TableResult:
    if options.output == "check":
        sorting = RowKeys.of(table, use.groups, use.computed, options).sorting(table.rows)
        return _in_order(table.context, [], table.context.run(checking(sorting.task), sorting.columns)[0].items)
    if options.within is None:
        return _sorted_rows(options, table, use)
    [column] = use.computed
    lists, field = _sorted_lists(options, table, Lists(table, column)), table.field(column)
    if options.output == "indices":
        return TableResult.in_own_order(options, table, [AnswerColumn(pa.field("index", lists.type), lists)])
    if lists.type != layouts.takeable(field.type):
        field = pa.field(field.name, lists.type)
    parts = [AnswerColumn(field, lists) if at == column else table.part(at) for at in use.returned]
    return TableResult.in_own_order(options, table, parts)


def _sorted_lists(options: SortOptions, table: Table, lists: Lists) -> pa.ChunkedArray:
    context, columns = table.context, list[WorkerColumn]()
    [(key, model)] = _sort_keys(table, [(lists.name, lists.items)], options)
    keys, types = tuple(key.sort_keys(columns, model)), tuple(column.dtype for column in columns)
    shape, rows = (len(lists.items),), lists.edges.size - 1
    task = Sort(columns=types, shape=shape, ragged_rows=rows, keys=keys, returned=(), indices=True)
    [found] = context.compute(with_algorithm(task, options), columns, lists.edges)
    context.regions.release(columns)
    order, items = found.items, table.store.in_few_chunks(lists.items)

    def taken(positions: NDArray[np.int64], starts: NDArray[np.int64]) -> pa.Array:
        if options.output == "indices":
            return pa.array(order[positions])
        return Picker(starts + order[positions]).take(items)

    result = lists.rebuilt(taken, pa.int64() if options.output == "indices" else items.type, options.limit)
    context.regions.release([found])
    return result


def _sort_keys(
    table: Table, columns: list[tuple[str, pa.ChunkedArray]], options: SortOptions
) -> list[tuple[Key, SortKey]]:
    for name, type in ((name, column.type) for name, column in columns):
        if options.bits and not (pa.types.is_unsigned_integer(type) and options.bits[1] <= type.bit_width):
            detail = f"bits needs unsigned keys of at least HI bits, and {quote(name)} is a {type}. Leave it out."
            raise Problem("invalid_option", detail)
    keys = ordered_keys(table, columns, options, orders_all=options.limit is None)
    if options.algorithm == "quick" and any(key.depends_on_values for key, _ in keys):
        raise not_for_the_quicksort()
    return [(key, replace(model, bits=options.bits)) for key, model in keys]


def _sorted_rows(options: SortOptions, table: Table, use: ColumnUse) -> TableResult:
    context, columns = table.context, list[WorkerColumn]()
    groupings, orderings = list(map(table.groups, use.groups)), list(map(table.keys, use.computed))
    keys = [
        (make_key(context, table.field(at).name, values), SortKey(0))
        for at, values in zip(use.groups, groupings, strict=True)
    ]
    names = [table.field(at).name for at in use.computed]
    keys += _sort_keys(table, list(zip(names, orderings, strict=True)), options)
    sort_keys = tuple(part for key, model in keys for part in key.sort_keys(columns, model))
    task = Sort(columns=(), shape=(table.rows,), keys=sort_keys, returned=())
    if use.groups and options.limit is not None:
        program = _in_groups(task, [key for key, _ in keys[: len(use.groups)]], columns, options)
        return _in_order(context, *table.parts_at(use.returned, _first_of_groups(context, program, columns, options)))

    task = _cut(task, options)
    if table.decodes_only(task.result_count):
        task = replace(task, columns=tuple(column.dtype for column in columns), indices=True)
        [found] = context.compute(with_algorithm(task, options), columns)
        context.regions.release(columns)
        return _in_order(context, *table.parts_at(use.returned, found.items))
    parts = [table.unchecked_part(at) for at in use.returned]
    made = {id(values): key for values, (key, _) in zip(groupings + orderings, keys, strict=True)}
    if options.folding:  # those keys hold other bytes than their columns
        made = {}
    carrier = Carrier(table, task, columns, parts, [made.get(id(part.data)) for part in parts])
    parts, order = carrier.sort(partial(with_algorithm, options=options), may_carry=options.algorithm != "quick")
    if order is not None:
        return _in_order(context, parts, order)
    table.forget_cells()
    return TableResult(parts, None, task.result_count)


def _in_order(context: TableContext, parts: list[AnswerColumn], order: NDArray[np.int64]) -> TableResult:
    """With no parts, the answer is the order itself."""
    if parts:
        return TableResult(parts, order, order.size)
    context.memory.keep(order.nbytes * (not order.flags.contiguous))
    positions = pa.chunked_array([layouts.array_of(pa.int64(), np.ascontiguousarray(order))])
    return TableResult([AnswerColumn(pa.field("index", pa.int64()), positions, True)], None, order.size)


def _cut(task: Sort, options: SortOptions) -> Sort:
    task = replace(task, limit=options.limit)
    return replace(task, window=options.slice and Window.of(range(task.kept)[slice(*options.slice)]))


def _in_groups(task: Sort, keys: list[Key], columns: list[WorkerColumn], options: SortOptions) -> Program:
    """It gives the order, and the edges of the groups that have these keys."""
    build, grouped = ProgramBuilder(), [placed for key in keys for placed in (key.nulls, key.values) if placed]
    task = replace(task, returned=tuple(position_in(columns, placed) for placed in grouped), indices=True)
    task = with_algorithm(replace(task, columns=tuple(column.dtype for column in columns)), options)
    *sorted_keys, positions = build.add(task, [build.input() for _ in columns])
    return build.finish([positions, *build.add(FindRuns(columns=task.results[:-1], count=task.count), sorted_keys)])


def _first_of_groups(
    context: TableContext, program: Program, columns: list[WorkerColumn], options: SortOptions
) -> NDArray[np.int64]:
    """They are moved to the front of the order, a part at a time."""
    found, runs = context.run(program, columns)
    context.regions.release(columns)
    order, edges, step, kept = found.items, runs.items, context.part_rows, 0
    with context.memory.using(64 * min(step, order.size)):
        for start in range(0, order.size, step):
            stop = min(start + step, order.size)
            own = edges[edges.searchsorted(start, "right") - 1 : edges.searchsorted(stop) + 1]
            firsts = np.maximum(own[:-1], start)
            lasts = np.minimum(np.minimum(own[1:], stop), own[:-1] + min(options.limit or 0, order.size))
            taken = order[groups.heads(firsts, np.maximum(lasts - firsts, 0))]
            order[kept : (kept := kept + taken.size)] = taken
    context.regions.release([runs])
    context.regions.shorten(found, kept)
    return found.items[slice(*options.slice or (None,))]
