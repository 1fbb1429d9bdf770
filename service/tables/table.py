"""A decoded table: the columns that a job needs, as cells and, on demand, as values."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from service.formats.arrow import layouts
from service.formats.helper_budget import Chore
from service.formats.interface import TableReader
from service.tables.context import TableContext
from service.tables.gather import AnswerColumn
from service.tables.keys import Key
from service.tables.output import Output
from service.tables.store import ColumnStore


class Table:
    output: Output  # where the job's answer goes
    margins: tuple[int, int] | None = None  # see `Output.place_text`

    def __init__(
        self, context: TableContext, reader: TableReader, data: pa.Buffer, needed: list[int], keeps_cells: bool
    ) -> None:
        """If it `keeps_cells`, the answer is in the reader's own format."""
        self.context = context
        self.store = ColumnStore(context, data)
        self._reader = reader
        self._keeps_cells = keeps_cells
        self._cells = self._loaded(needed)
        self.rows = len(self._cells[needed[0]])

    def field(self, column: int) -> pa.Field:
        return self._reader.schema.field(column)

    def values(self, column: int) -> pa.ChunkedArray:
        """To compute on. Fractions in text may be rounded."""
        return self._reader.typed(column, self._cells[column], computed=True)

    def keys(self, column: int) -> pa.ChunkedArray:
        return self._reader.compared(column, self._cells[column], as_groups=False)

    def key_in_place(self, column: int) -> Key | None:
        """In byte order, if the worker can rank the column's text where it lies. It spares a copy of that."""
        return None

    def groups(self, column: int) -> pa.ChunkedArray:
        return self._reader.compared(column, self._cells[column], as_groups=True)

    def part(self, column: int) -> AnswerColumn:
        """As the answer has it."""
        field, cells = self.field(column), self._cells[column]
        data = cells if self._keeps_cells else self._reader.typed(column, cells, computed=False)
        if data is not cells or (not self._keeps_cells and self._reader.marks_cells):
            field = pa.field(field.name, data.type)
        elif data.type not in (field.type, layouts.takeable(field.type)):  # its dictionary's indices have widened
            field = field.with_type(data.type)
        return AnswerColumn(field, data)

    def unchecked_part(self, column: int) -> AnswerColumn:
        """Nothing may follow its offsets or views until the `checks` are done."""
        return self.part(column)

    def checks(self) -> list[Chore]:
        return []

    def forget_cells(self) -> None:
        """The worker has moved all the answer's columns. Views may still point into the cells."""

    def decodes_only(self, rows: int) -> bool:
        """Whether an answer of so few rows should come from `parts_at`, which will leave the others undecoded."""
        return False

    def parts_at(self, columns: list[int], order: NDArray[np.int64]) -> tuple[list[AnswerColumn], NDArray[np.int64]]:
        """Parts that have at least these rows, and where the rows are in them."""
        return list(map(self.part, columns)), order

    def _loaded(self, columns: list[int]) -> dict[int, pa.ChunkedArray]:
        schema, reader = pa.schema(map(self.field, columns)), self._reader
        loaded = self.store.load(schema, reader.batches(columns), reader.cell_bytes(columns))
        return dict(zip(columns, loaded, strict=True))
