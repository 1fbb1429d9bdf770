"""What reading and typing a table leaves in memory, and what it takes meanwhile."""

from contextlib import suppress
from functools import cached_property

import pyarrow as pa

from gpu.memory.units import KIB, MIB
from service.core.errors import Problem
from service.formats.arrow import layouts
from service.formats.interface import Reading, TextTableReader
from service.formats.parquet.reader import ParquetReader
from service.formats.registry import FORMATS, JSON
from service.formats.spelling import characters
from service.helper.estimate.job import PlannedJob
from service.tables import parquet_table, store
from service.tables.outlook import ColumnOutlook
from service.tables.text_table import ROWS

_TYPED_COLUMNS = 64  # of a wider table of text, the rest are taken for text
_HEAD_BYTES = 256 * KIB
_OBJECT_BYTES = 512  # Arrow's, for a column of a chunk
# For each item: the edges and lengths of lists, the partial sums of decimals, text on its way to being typed.
_LIST_BYTES, _DECIMAL_BYTES, _TYPING_BYTES = 32, 40, 9


def _with_slack(size: int) -> int:
    """Regions for cells are reserved an eighth at a time."""
    return size * 9 // 8


class Cells:
    def __init__(self, job: PlannedJob) -> None:
        self._job = job
        self.columns: dict[int, ColumnOutlook] = {}  # by position in the table
        self.use = job.use  # its `returned` are keys of `columns`
        self.items = job.rows  # with `within`, those of all the lists
        self.region_bytes = self.kept_bytes = 0
        self._text_bytes = self._typing_bytes = 0
        if isinstance(job.reader, TextTableReader):
            self._add_text(job.reader)
        else:
            self._add_values()
        self.returned = [self.columns[at] for at in self.use.returned]
        if job.options.within is not None:
            self._flatten(job.use.computed[0])
        if not job.use.only_compares:
            decimals = sum(pa.types.is_decimal(self.columns[at].sample.type) for at in job.use.computed)
            self.kept_bytes += self.items * (len(job.use.added) + _DECIMAL_BYTES * decimals)

    @cached_property
    def answer_rows(self) -> int:
        options, rows = self._job.options, self._job.rows
        if (each := options.rows_for_each_group) is not None and options.within is None:
            rows = min(rows, each * _distinct([self.columns[at].sample for at in self.use.groups], rows))
        return len(range(rows)[slice(*options.slice)]) if options.slice else rows

    def working_bytes(self) -> int:
        job, reader = self._job, self._job.reader
        if isinstance(reader, ParquetReader):
            reading = parquet_table.decoding_bytes(job.context, reader, job.read)
        else:
            way = Reading(job.card_finder is not None, job.moves_rows, self._text_bytes)
            reading = reader.working_bytes(job.read, way)
            if not reader.is_view and (not job.moves_rows or any(self.columns[at].is_text for at in job.keys)):
                reading += store.joining_bytes(job.context.memory, self.region_bytes)
        return max(reading, self._typing_bytes) + _OBJECT_BYTES * len(job.read)

    def _add_values(self) -> None:
        """For a format that has types of its own."""
        job, reader, rows = self._job, self._job.reader, self._job.rows
        for at, sample in zip(job.read, reader.sample(job.read, job.keys), strict=True):
            size, plain = reader.cell_bytes([at]), layouts.takeable(sample.type)
            if plain != sample.type and not layouts.is_view(sample.type):  # runs are expanded
                size = max(size, layouts.total_bytes(sample) * rows // max(1, len(sample)))
                sample = layouts.converted(sample[:1], plain)
                self.region_bytes += size * reader.is_view
            if (typed := reader.typed(at, cells := pa.chunked_array([sample]), True)) is not cells:
                self.kept_bytes += size * (at in job.keys or not job.keeps_cells)
                sample = typed.combine_chunks()
            if pa.types.is_dictionary(sample.type):  # it is merged, and its values are ranked
                self.kept_bytes += reader.merging_bytes(at) + 32 * len(sample.dictionary)
            self.columns[at] = ColumnOutlook(sample, size)
        if reader.is_view:
            return
        picks = isinstance(reader, ParquetReader) and job.use.only_compares
        decoded = self.answer_rows if picks and self.answer_rows <= rows // parquet_table.FEW_SHARE else rows
        for at, column in self.columns.items():
            self.region_bytes += _with_slack(column.size if at in job.keys else column.size * decoded // max(1, rows))

    def _add_text(self, reader: TextTableReader) -> None:
        job, rows, head = self._job, self._job.rows, self._job.data[:_HEAD_BYTES].to_pybytes()
        # Later rows are often longer than the first.
        stretch = max(1.0, job.data.size * head.count(b"\n") / max(1, rows * len(head)))
        texts = {}
        for place, (at, cells) in enumerate(zip(job.read, reader.sample(job.read, job.keys), strict=True)):
            texts[at] = ColumnOutlook(cells, int(cells.nbytes * stretch * rows / max(1, len(cells))))
            values = cells
            if at in job.keys or (place < _TYPED_COLUMNS and not job.keeps_cells):
                with suppress(Problem):  # the rest of the column may settle it
                    values = reader.typed(at, pa.chunked_array([cells]), at in job.keys).combine_chunks()
            self._add_typed(reader, at, texts[at], values)
        self._text_bytes = sum(text.size for text in texts.values())
        if job.moves_rows:
            self.columns[ROWS] = ColumnOutlook(pa.array([], pa.large_binary()), job.data.size + 4 * rows)
            self.use = job.use._replace(returned=[ROWS] if job.use.returned else [])
        elif job.keeps_cells:  # a column's text comes back, so it gets a position beside that of its values
            self.columns |= {len(reader.schema) + at: text for at, text in texts.items()}
            self.use = job.use._replace(returned=[len(reader.schema) + at for at in job.use.returned])

    def _add_typed(self, reader: TextTableReader, at: int, text: ColumnOutlook, values: pa.Array) -> None:
        """A plain column is typed straight into a region. Any other is typed in the helper's own memory."""
        job, cells = self._job, text.sample
        size = text.size if layouts.is_bytes(values.type) else values.nbytes * job.rows // max(1, len(values))
        self.columns[at] = ColumnOutlook(values, size)
        is_plain = values is cells or reader.is_plain(at, cells, values)
        types_as_it_reads = job.moves_rows or (reader.reads_columns and not job.keeps_cells)
        is_json = FORMATS[job.message.format].table_codec is JSON
        is_trimmed = not is_json and layouts.is_bytes(values.type) and len(characters(values)) < len(characters(cells))
        if values is cells or (is_plain and types_as_it_reads):
            self.region_bytes += _with_slack(size)
            self.kept_bytes += job.rows // 4 + size * is_trimmed
        elif is_plain and is_json:
            self.region_bytes += _with_slack(text.size + size)
        else:
            self.region_bytes += _with_slack(text.size)
            self.kept_bytes += size if is_json or is_trimmed or values.type != cells.type else 0
            self._typing_bytes = max(self._typing_bytes, _typing_bytes(job, text.size))

    def _flatten(self, at: int) -> None:
        """With `within`, the keys are the lists' items."""
        lists, rows = self.columns[at], self._job.rows
        flat = lists.sample.flatten() if layouts.is_list(lists.sample.type) else lists.sample
        self.items = max(rows, lists.size * len(flat) // max(1, lists.sample.nbytes))
        self.columns[at] = ColumnOutlook(flat, lists.size)
        self.region_bytes += lists.size + 16 * self.items
        self.kept_bytes += _LIST_BYTES * rows + lists.size * bool(lists.sample.null_count)


def _typing_bytes(job: PlannedJob, size: int) -> int:
    """A column of text of this size is typed in pieces, as `TextColumn` cuts them."""
    memory, in_all = job.context.memory, 6 * size + 200 * job.rows
    piece = min(max(MIB, size // 24), 8 * MIB, memory.budget >> 9)
    each = in_all * piece // (size + 8 * job.rows + 1)
    return _TYPING_BYTES * job.rows + memory.in_flight(each, in_all * 5 // 4)  # short pieces are charged as full ones


def _distinct(samples: list[pa.Array], rows: int) -> int:
    """How many groups there are, if new ones go on appearing as often as they do at the sample's end."""
    count = min(map(len, samples), default=0)
    if not samples or count < 8:
        return rows if samples else 1
    try:
        plain = [layouts.converted(one[:count], layouts.takeable(one.type)) for one in samples]
        table, late = pa.table(plain, list(map(str, range(len(plain))))), count // 8
        early, seen = (
            len(table[:stop].group_by(table.column_names, use_threads=False).aggregate([]))
            for stop in (count - late, count)
        )
    except pa.ArrowException:
        return rows
    return int(seen + (seen - early) * (rows - count) // late)
