"""A table's job from end to end: decode, have the operation compute, gather and encode."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import cast

import pyarrow as pa
from msgspec.structs import replace

from service.core.errors import Problem
from service.formats import table_codecs
from service.formats.arrow.ipc import ArrowReader
from service.formats.csv.reader import CsvReader
from service.formats.interface import AnswerRows, Sink, TableReader, TextTableReader
from service.formats.joining.parquet import ParquetParts
from service.formats.numpy.table_writer import raw_dtype
from service.formats.parquet.reader import ParquetReader
from service.formats.parquet.writer import write_row_groups
from service.formats.registry import FORMATS, FormatName
from service.helper.estimate.job import PlannedJob, sure_bytes
from service.helper.estimate.stages import estimate
from service.helper.joining import join_parts
from service.helper.parquet_layout import parquet_layout, reserve_footer
from service.helper.stored_types import check_stored_types
from service.operations.options import JobOptions
from service.operations.table_operation import ColumnUse, TableOperation
from service.tables.answer_parts import write_parts
from service.tables.arrow_table import ArrowTable
from service.tables.context import TableContext
from service.tables.output import Output
from service.tables.parquet_table import ParquetTable
from service.tables.sinks import RegionSink
from service.tables.table import Table
from service.tables.text_table import ROWS, ConvertedTable, TextTable, moves_rows
from service.tables.workspace import RegionWorkspace, text_in_arena
from service.workers import helper_protocol as m

# A table that is smaller than this share of the budget is spared a round trip.
_SMALL_SHARE = 64


def run_job(
    job: m.TableJob, data: pa.Buffer, context: TableContext, pool: ThreadPoolExecutor, files: list[int]
) -> m.TableOutcome:
    """`files` are the data's, if it is mapped from one, and then the answer's."""
    if job.goal == "join":
        return join_parts(job, data, context, pool)
    file = files[-1] if job.has_answer_file else None
    if job.offset is None and job.goal == "answer" and (job.format not in FORMATS or FORMATS[job.format].is_text):
        with context.timing("read"):
            data = text_in_arena(context, data, files[0])
    operation, options = cast(TableOperation, import_module(job.module)), cast(JobOptions, pickle.loads(job.options))
    format: FormatName = table_codecs.json_kind(data) if job.format == "json or jsonl" else job.format
    answer_format, text = job.answer_format or format, options.text
    table_codecs.check_text_options(text, format, answer_format)
    with context.timing("decode"):
        reader: TableReader
        if job.parts:
            reader = ParquetParts(job.parts, data, text, context.memory)
        else:
            reader = table_codecs.READERS[format](data, format, text, context.memory)
        workspace = RegionWorkspace(context, data)
        if isinstance(reader, TextTableReader):
            reader.workspace = workspace
            if job.goal == "answer":
                reader.read_ahead(None if options.columns else options.computed_names, answer_format)
    if job.goal == "outline":
        return m.Outline(reader.schema.names, None if FORMATS[format].is_text else reader.rows)
    if job.goal == "survey":
        return _surveyed(reader, operation, options)
    use = _column_use(reader, operation, options)
    check_stored_types(reader, use, answer_format)
    if answer_format in reader.own_formats:
        reader.will_write_back(as_declared=[] if use.only_compares else [*use.ordering, *use.computed])
    if job.goal == "plan":
        job = replace(job, format=format)
        return estimate(PlannedJob(job, data, context, reader, options, use, answer_format), operation)
    if (size := sure_bytes(reader, options, use)) > job.budget // _SMALL_SHARE:
        context.ask(m.Expect(size))

    keeps_cells = answer_format in reader.own_formats
    with context.timing("decode"):
        table, use = _opened(context, reader, workspace, data, use, answer_format, options)
    output = table.output = Output(context, pool, file, answer_format, reader.schema.metadata, bool(options.parts))
    with context.timing("keys"):
        parts, order, rows = operation.run(options, table, use, job.part)
    answer = output.answer(parts, order, rows, table.store.in_few_chunks)
    if answer_format == "parquet" and options.row_group_rows:
        reserve_footer(context.memory, answer, options.row_group_rows)

    def encode(rows: AnswerRows, sink: Sink) -> None:
        if answer_format == "parquet":
            write_row_groups(rows, sink, parquet_layout(options, reader, use, job.part))
        elif isinstance(table, TextTable) and use.returned:
            table.reader.write_rows(rows, sink)
        elif keeps_cells:
            reader.write_back(rows, answer_format, sink)
        else:
            table_codecs.WRITERS[answer_format](rows, answer_format, text, sink)

    sink, written = output.sink(answer), []
    try:
        with context.timing("encode"):
            if options.parts:
                compression = options.compression_around(answer_format)
                written = write_parts(context, answer, options.parts, encode, compression, sink)
            else:
                encode(answer, sink)
        with context.timing("write"):
            sink.flush()
    finally:
        sink.abandon()
    region = sink.region.number if isinstance(sink, RegionSink) else None
    dtype = raw_dtype(answer.schema) if answer_format == "raw" else None
    is_guessed = len(reader.schema) == 1 and text.header is None and not text.named
    lone_header = is_guessed and isinstance(reader, CsvReader) and reader.dialect.header is not None
    return m.Answered(answer_format, region, sink.tell(), rows, dtype, context.stopwatch.seconds, written, lone_header)


def _opened(
    context: TableContext,
    reader: TableReader,
    workspace: RegionWorkspace,
    data: pa.Buffer,
    use: ColumnUse,
    answer_format: FormatName,
    options: JobOptions,
) -> tuple[Table, ColumnUse]:
    """A text table whose rows are kept whole returns them as its one column."""
    if isinstance(reader, TextTableReader):
        if moves_rows(reader, use.returned, answer_format):
            replaced = use.computed if options.within is not None and not use.added else []
            table = TextTable(context, reader, workspace, use.read, bool(use.added or replaced))
            return table, use._replace(returned=[ROWS, *replaced] if use.returned else [])
        if reader.reads_columns and answer_format not in reader.own_formats:
            return ConvertedTable(context, reader, workspace, use.needed), use
    if isinstance(reader, ParquetReader):
        return ParquetTable(context, reader, data, list(dict.fromkeys(use.read)), use.returned), use
    keeps_cells = answer_format in reader.own_formats
    if isinstance(reader, ArrowReader):
        return ArrowTable(context, reader, data, use.needed, keeps_cells), use
    return Table(context, reader, data, use.needed, keeps_cells), use


def _column_use(reader: TableReader, operation: TableOperation, options: JobOptions) -> ColumnUse:
    if not reader.schema.names:
        raise Problem("unsupported_type", "The table has no columns. Send one that has.")
    return operation.columns(options, reader.schema.names)


def _surveyed(reader: TableReader, operation: TableOperation, options: JobOptions) -> m.Surveyed:
    """A table with no rows may lack the columns."""
    try:
        needed = _column_use(reader, operation, options).needed
    except Problem:
        if reader.rows:
            raise
        needed = list(range(len(reader.schema)))
    schema = pa.schema([reader.schema.field(at) for at in needed])
    groups = reader.group_rows if isinstance(reader, ParquetReader) else []
    return m.Surveyed(reader.rows, reader.cell_bytes(needed), schema.serialize().to_pybytes(), reader.codec, groups)
