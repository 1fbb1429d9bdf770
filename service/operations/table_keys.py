"""A table's keys as the options ask for them, for every operation that compares rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from gpu.tasks import Sort, SortKey
from service.core.errors import Problem, quote
from service.operations.key_options import KeyOptions
from service.tables import folding
from service.tables.context import TableContext
from service.tables.keys import Key, make_key
from service.tables.outlook import TableOutlook
from service.tables.regions import WorkerColumn
from service.tables.table import Table

types = pa.types


def ordered_keys(
    table: Table, columns: Sequence[tuple[str, pa.ChunkedArray]], options: KeyOptions, orders_all: bool = False
) -> list[tuple[Key, SortKey]]:
    """The key of each named column of `by`, and how it is to be compared."""
    if options.folding and not any(folding.is_text(column.type) for _, column in columns):
        name, type = columns[0][0], columns[0][1].type
        advice = f"Leave it out, or for CSV set types={name}:string."
        raise Problem("invalid_option", f"key={options.key} needs text, and {quote(name)} is a {type}. {advice}")
    keys = []
    for place, (name, column) in enumerate(columns):
        model = options.key_at(place)
        if model.by_magnitude and not _has_magnitude(column.type):
            detail = f"key=abs needs numbers, and {quote(name)} is a {column.type}. Leave it out."
            raise Problem("invalid_option", detail)
        if options.folding and folding.is_text(column.type):
            column = folding.folded(table, name, column, is_natural=options.key == "natural")
        key = make_key(table.context, name, column, model.by_magnitude, orders_all)
        keys.append((key, replace(model, by_magnitude=model.by_magnitude and key.fields == [None])))
    return keys


def _has_magnitude(type: pa.DataType) -> bool:
    type = type.value_type if types.is_dictionary(type) else type
    kinds = (types.is_integer, types.is_floating, types.is_decimal, types.is_duration, types.is_boolean)
    return any(is_kind(type) for is_kind in kinds)


class RowKeys(NamedTuple):
    """Whole columns of numbers that order the rows: by their groups first, and then by `by`."""

    groups: list[Key]
    ordered: list[tuple[Key, SortKey]]

    @classmethod
    def of(cls, table: Table, groups: Sequence[int], by: Sequence[int] = (), options: KeyOptions | None = None) -> Self:
        context = table.context
        grouping = [make_key(context, table.field(at).name, table.groups(at)) for at in groups]
        if options and len(by) == 1 and not options.key and (key := table.key_in_place(by[0])):
            ordered = [(key, options.key_at(0))]
        else:
            named = [(table.field(at).name, table.keys(at)) for at in by]
            ordered = ordered_keys(table, named, options) if options and by else []
        return cls(
            [word for key in grouping for word in _words(context, key)],
            [(word, model) for key, model in ordered for word in _words(context, key)],
        )

    @classmethod
    def planned(cls, table: TableOutlook, groups: Sequence[int], by: Sequence[int] = ()) -> Self:
        def words(columns: Sequence[int]) -> list[Key]:
            return [word for at in columns for word in table.words(at)]

        return cls(words(groups), [(key, SortKey(0)) for key in words(by)])

    def stored(self, context: TableContext) -> "RowKeys":
        """For keys that several programs will read."""
        groups = [key.stored(context) for key in self.groups]
        return RowKeys(groups, [(key.stored(context), model) for key, model in self.ordered])

    def sorting(self, rows: int) -> "Sorting":
        columns = list[WorkerColumn]()
        keys = [part for key in self.groups for part in key.sort_keys(columns, SortKey(0))]
        group_columns = len(columns)
        keys += [part for key, model in self.ordered for part in key.sort_keys(columns, model)]
        task = Sort(columns=tuple(column.dtype for column in columns), shape=(rows,), keys=tuple(keys), returned=())
        return Sorting(task, columns, group_columns)


class Sorting(NamedTuple):
    task: Sort  # which returns nothing yet
    columns: list[WorkerColumn]  # that it reads
    group_columns: int  # how many of them, from the first, are the groups'


def _words(context: TableContext, key: Key) -> Iterator[Key]:
    """Only a sort compares the fields of a wide decimal where they lie."""
    if key.fields == [None]:
        yield key
        return
    wide = key.values.items
    for place, (offset, dtype) in enumerate(filter(None, key.fields)):
        word = np.ndarray(wide.size, dtype, wide, offset * bool(wide.size), wide.strides)
        yield Key(context.regions.holding(word), [None], None if place else key.nulls)
    context.regions.release([key.values])
