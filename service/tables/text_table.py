"""A table of text whose rows are moved as they are. It costs the same however many columns are only carried."""

import pyarrow as pa

from service.formats.interface import Purpose, RowRanges, TableReader, TextTableReader
from service.tables import text_keys
from service.tables.context import TableContext
from service.tables.gather import AnswerColumn
from service.tables.keys import Key
from service.tables.ranges import ByteRanges
from service.tables.table import Table
from service.tables.workspace import RegionWorkspace

ROWS = -1  # the position of the one column that is returned: each row's text


def moves_rows(reader: TableReader, returned: list[int], answer_format: str) -> bool:
    """Whether the job can have a `TextTable`."""
    is_whole = returned in ([], list(range(len(reader.schema))))
    return is_whole and isinstance(reader, TextTableReader) and reader.keeps_rows(answer_format)


class TextTable(Table):
    def __init__(
        self,
        context: TableContext,
        reader: TextTableReader,
        workspace: RegionWorkspace,
        read: list[int],
        is_extended: bool,
    ) -> None:
        """If it `is_extended`, the answer gains columns."""
        self.context = context
        self.store = workspace.store
        self.reader = self._reader = reader
        self._workspace = workspace
        self.ranges = reader.find_rows(sorted(set(read)))
        self._unasked = len(read)
        self.rows = self.ranges.starts.size - (self.ranges.stops is None)
        self.margins = None if is_extended else reader.margins()

    def values(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "values")

    def keys(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "keys")

    def key_in_place(self, column: int) -> Key | None:
        is_reachable = self.rows and self._workspace.column(self.ranges.text).place.file is None
        cells = self.reader.cell_ranges(self.ranges) if is_reachable else None
        return cells and Key(text_keys.ranks(self.context, self._byte_ranges(cells)), [None], None)

    def groups(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "groups")

    def part(self, column: int) -> AnswerColumn:
        assert column == ROWS
        rows = self._byte_ranges(self.ranges)
        return AnswerColumn(pa.field("", pa.large_binary()), rows, terminator=self.ranges.terminator)

    def _byte_ranges(self, ranges: RowRanges) -> ByteRanges:
        bounds = [self._workspace.column(items) for items in (ranges.starts, ranges.stops) if items is not None]
        return ByteRanges(bounds, self._workspace.column(ranges.text), ranges.text)

    def _found(self, column: int, purpose: Purpose) -> pa.ChunkedArray:
        """An operation asks once for each column that it uses, so the cells can go after the last."""
        with self.context.timing("type"):
            values = self.reader.found_column(column, purpose)
        self._unasked -= 1
        if not self._unasked:
            self.reader.forget_cells()
        return values


class ConvertedTable(Table):
    """A table of text that is answered in another format, and whose reader types its columns as it reads them."""

    def __init__(
        self, context: TableContext, reader: TextTableReader, workspace: RegionWorkspace, needed: list[int]
    ) -> None:
        self.context = context
        self.store = workspace.store
        self._reader = reader
        self._found = reader.found_column
        self.rows = reader.read_columns(needed)

    def values(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "values")

    def keys(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "keys")

    def groups(self, column: int) -> pa.ChunkedArray:
        return self._found(column, "groups")

    def part(self, column: int) -> AnswerColumn:
        with self.context.timing("type"):
            values = self._found(column, "conversion")
        return AnswerColumn(pa.field(self.field(column).name, values.type), values)
