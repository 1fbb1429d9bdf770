"""Tables in JSON and JSON Lines. A cell is a value's own text, and is null where a record lacks the field."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu.memory.units import MIB
from service.errors import Problem, quote
from service.formats.schema import MAX_COLUMNS
from service.tables.formats import json_syntax as syntax
from service.tables.formats import json_types, json_writer
from service.tables.formats.interface import Reader, Result, Sink
from service.tables.formats.spelling import TEXT, characters, joined, offsets_of
from service.tables.heap import Heap
from service.tables.text_options import TextOptions

T = TypeVar("T")
Block: TypeAlias = memoryview | pa.Array  # whole lines, or items of a document's list

_VALUES = "values"
_COLUMN_COUNT = f"A table needs from 1 to {MAX_COLUMNS} columns."
_A_TABLE = "A table is an object of lists, or a list of records."
_BARE_NON_FINITE = re.compile(r'("(?:[^"\\]++|\\.)*+")|-?Infinity|NaN')


class _Survey(NamedTuple):
    rows: int
    sizes: dict[bytes, int]  # of each field's text
    first_record: int | None  # positions among the rows
    first_other: int | None


class _BadLine(Exception):
    """Its position in its block, and what is wrong."""


class JsonTableReader(Reader):
    """Any record may bring a new column, so the constructor reads them all."""

    own_formats = ("json", "jsonl")

    def __init__(self, data: pa.Buffer, format: str, options: TextOptions, heap: Heap) -> None:
        self._heap = heap
        self._shape: Literal["lists", "records", "values"]
        self._blocks: Sequence[Block] = []
        text = _as_utf8(memoryview(data).cast("B"), heap)
        if format == "jsonl":
            self._newline = b"\n" if re.search(b"\n", text) else b"\r"
            self._blocks = list(_whole_lines(text, self._newline, syntax.block_bytes(heap)))
            self._block_cost = max((syntax.working_bytes(block) for block in self._blocks), default=0)
            sizes = self._survey()
        else:
            sizes = self._read_document(text)
        if not 0 < len(sizes) <= MAX_COLUMNS:
            raise Problem("unsupported_type", _COLUMN_COUNT)
        self.schema = pa.schema([(_name(name), TEXT) for name in sizes])
        self._sizes = list(sizes.values())

    def cell_bytes(self, columns: Sequence[int]) -> int:
        return sum(self._sizes[column] + 9 * self.rows + 8 for column in columns)

    def batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(column) for column in columns])
        if self._shape == "lists":
            table = pa.Table.from_arrays([self._lists[column] for column in columns], schema=schema)
            yield from table.to_batches(max(1, 4 * MIB * self.rows // max(1, self.cell_bytes(columns))))
        elif self._shape == "values":
            for items in self._each(self._items):
                yield pa.RecordBatch.from_arrays([items] * len(columns), schema=schema)
        else:
            yield from self._record_batches(schema)

    def typed(self, column: int, cells: pa.ChunkedArray, computed: bool) -> pa.ChunkedArray:
        return json_types.typed(self.schema.field(column).name, cells, computed, self._heap)

    def write_back(self, result: Result, format: str, sink: Sink) -> None:
        def spell(column: pa.Array) -> pa.Array:
            return _standard(column, one_line=format == "jsonl") if column.type == TEXT else json_writer.as_json(column)

        if self._shape == "lists" and format == "json":
            json_writer.write_lists(result, sink, spell)
        else:
            bare = self._shape == "values" and result.schema.names == [_VALUES]
            json_writer.write_rows(result, sink, spell, lines=format == "jsonl", bare=bare)

    def _read_document(self, text: memoryview) -> dict[bytes, int]:
        with self._heap.using(syntax.working_bytes(text)):
            document = _document(text)
            if (initial := chr(syntax.initials(document)[0])) not in "[{":
                raise Problem("unsupported_type", f"The JSON is a single value. {_A_TABLE}")
            top = syntax.members(document)
            if initial == "{":
                self._lists = _lists(top)
        if initial == "{":
            self._heap.keep(sum(items.get_total_buffer_size() for items in self._lists))
            self._shape, self.rows = "lists", len(self._lists[0])
            return {name: items.nbytes for name, items in zip(top.names.to_pylist(), self._lists, strict=True)}
        self._heap.keep(top.values.get_total_buffer_size())
        self._blocks = list(syntax.blocks(top.values, syntax.block_bytes(self._heap)))
        self._block_cost = max((syntax.working_bytes(characters(block)) for block in self._blocks), default=0)
        return self._survey()

    def _each(self, function: Callable[[Block], T]) -> Iterator[T]:
        if len(self._blocks) == 1:
            with self._heap.using(self._block_cost):
                yield function(self._blocks[0])
        else:
            yield from self._heap.map(function, self._blocks, self._block_cost)

    def _lines(self, block: memoryview) -> pa.Array:
        lines = pc.split_pattern(pa.array([bytes(block)], pa.large_binary()), self._newline).values
        return pc.ascii_trim(lines.view(TEXT), " \t\r")

    def _items(self, block: Block) -> pa.Array:
        if not isinstance(block, memoryview):
            return block
        lines = self._lines(block)
        return lines.filter(np.diff(offsets_of(lines)) > 0)

    def _survey(self) -> dict[bytes, int]:
        sizes: Counter[bytes] = Counter()
        self.rows, done, has_records, other = 0, 0, False, None
        try:
            for survey in self._each(self._survey_block):
                has_records |= survey.first_record is not None
                if other is None and survey.first_other is not None:
                    other = (done, survey.first_other)
                if has_records and other:
                    raise Problem(
                        "unsupported_type", f"{self._place(*other)} is not a record, as others are. Remove it."
                    )
                sizes.update(survey.sizes)
                if len(sizes) > MAX_COLUMNS:
                    raise Problem("unsupported_type", _COLUMN_COUNT)
                self.rows += survey.rows
                done += 1
        except _BadLine as bad:
            line, reason = bad.args
            detail = f"Line {self._line_number(done, line)} is not valid JSON: {reason}. Write one value on each line."
            raise Problem("malformed_input", detail) from None
        self._shape = "records" if has_records else "values"
        return dict(sizes) or ({} if has_records else {_VALUES.encode(): 0})

    def _survey_block(self, block: Block) -> _Survey:
        if isinstance(block, memoryview):
            _check_lines(bytes(block), self._newline)
        items = self._items(block)
        is_record = syntax.initials(items) == ord("{")
        firsts = [int(chosen.argmax()) if chosen.any() else None for chosen in (is_record, ~is_record)]
        if not is_record.all():
            syntax.check_nested(items)
            return _Survey(len(items), {_VALUES.encode(): items.nbytes}, *firsts)
        records = syntax.members(items)
        syntax.check_names(records)
        syntax.check_nested(records.values)
        sizes = np.bincount(records.names.indices.to_numpy(), np.diff(offsets_of(records.values)))
        return _Survey(
            len(items), dict(zip(records.names.dictionary.to_pylist(), map(int, sizes), strict=True)), *firsts
        )

    def _line_number(self, block: int, line: int) -> int:
        return sum(bytes(earlier).count(self._newline) for earlier in self._blocks[:block]) + line + 1

    def _place(self, block: int, row: int) -> str:
        if not isinstance(found := self._blocks[block], memoryview):
            return f"Item {sum(map(len, self._blocks[:block])) + row}"
        line = np.flatnonzero(np.diff(offsets_of(self._lines(found))))[row]
        return f"Line {self._line_number(block, int(line))}"

    def _record_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        def split(block: Block) -> tuple[int, syntax.Members]:
            items = self._items(block)
            return len(items), syntax.members(items)

        names = pa.array(schema.names, pa.large_binary())
        # Short records can lack thousands of fields, each of which takes a cell.
        step = max(1, min(self.rows, syntax.block_bytes(self._heap) // (len(names) + 1)))
        with self._heap.using(32 * step * (len(names) + 1)):
            for rows, records in self._each(split):
                for start in range(0, rows, step):
                    cells = syntax.fields(records, names, start, min(rows, start + step))
                    yield pa.RecordBatch.from_arrays(cells, schema=schema)


def _as_utf8(data: memoryview, heap: Heap) -> memoryview:
    encoding = json.detect_encoding(bytes(data[:4]))
    if encoding.startswith("utf-8"):
        return data[len(codecs.BOM_UTF8) :] if encoding == "utf-8-sig" else data
    heap.keep(2 * len(data))
    with heap.using(4 * len(data)):
        try:
            return memoryview(str(data, encoding).encode())
        except UnicodeError as error:
            raise Problem("malformed_input", f"The body is not valid JSON: {error}. Save it as UTF-8.") from None


def _whole_lines(text: memoryview, newline: bytes, size: int) -> Iterator[memoryview]:
    if not re.search(rb"\S", text):
        raise Problem("malformed_input", "The body is empty. Send one JSON value on each line.")
    line_end, start = re.compile(newline), 0
    while start < len(text):
        stop = found.end() if (found := line_end.search(text, start + size)) else len(text)
        yield text[start:stop]
        start = stop


def _check_lines(text: bytes, newline: bytes) -> None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        raise _BadLine(text.count(newline, 0, error.start), "it is not UTF-8") from None
    for position, line in enumerate(syntax.lenient(text).split(newline)):
        if line.strip(b" \t\r") and (reason := syntax.fault(line)):
            raise _BadLine(position, reason)


def _document(view: memoryview) -> pa.Array:
    text = bytes(view)
    if not text or text.isspace():
        raise Problem("malformed_input", f"The body is empty. {_A_TABLE}")
    if reason := syntax.fault(syntax.lenient(text)):
        remedy = "Correct it there."
        if at := re.search(r"byte (\d+)", reason):
            line = text.count(b"\n", 0, int(at[1])) + 1
            reason += f", on line {line}"
        if reason.startswith("trailing characters"):
            remedy = "If it is JSON Lines, send Content-Type: application/x-ndjson."
        raise Problem("malformed_input", f"The body is not valid JSON: {reason}. {remedy}")
    try:
        return pa.array([text.strip()], pa.large_binary()).cast(TEXT)
    except pa.ArrowInvalid:
        raise Problem("malformed_input", "The body is not valid JSON: it is not UTF-8. Save it as UTF-8.") from None


def _lists(table: syntax.Members) -> list[pa.Array]:
    syntax.check_names(table)
    if not 0 < len(table.values) <= MAX_COLUMNS:
        raise Problem("unsupported_type", _COLUMN_COUNT)
    names = [_name(name) for name in table.names.to_pylist()]
    if (strays := np.flatnonzero(syntax.initials(table.values) != ord("["))).size:
        raise Problem("unsupported_type", f"{quote(names[strays[0]])} is not a list. {_A_TABLE}")
    cells = syntax.members(table.values)
    syntax.check_nested(cells.values)
    lengths = np.bincount(cells.parents, minlength=len(names)).tolist()
    if len(set(lengths)) > 1:
        found = quote(dict(zip(names, lengths, strict=True)))
        raise Problem("unsupported_type", f"A table's columns must have one length, not {found}.")
    return [cells.values.slice(at * rows, rows) for at, rows in enumerate(lengths)]


def _name(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        shown = quote(name.decode(errors="surrogatepass"))
        raise Problem("malformed_input", f"The name {shown} is not valid Unicode. Rename it.") from None


def _standard(cells: pa.Array, one_line: bool) -> pa.Array:
    """With NaN and the infinities in quotes."""
    text = bytes(characters(cells))
    if one_line and (b"\n" in text or b"\r" in text):
        cells = pc.replace_substring_regex(cells, r"[\r\n]\s*", "")
    if b"NaN" not in text and b"Infinity" not in text:
        return cells
    cells = pc.if_else(pc.is_in(cells, pa.array(syntax.NON_FINITE, TEXT)), joined('"', cells, '"'), cells)
    nested = pc.match_substring_regex(cells, r"(?s)^[\[{].*(NaN|Infinity)").fill_null(False)
    quoted = [_BARE_NON_FINITE.sub(lambda m: m[1] or f'"{m[0]}"', cell) for cell in cells.filter(nested).to_pylist()]
    return pc.replace_with_mask(cells, nested, pa.array(quoted, TEXT))
