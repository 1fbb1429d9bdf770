"""Lines end at LF alone, and nothing in them has a meaning, so their order is that of `LC_ALL=C sort`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu.memory.units import MIB
from service.formats.helper_budget import HelperBudget
from service.formats.interface import AnswerRows, Purpose, RowRanges, Sink, TextTableReader
from service.formats.lines.writer import write_lines
from service.formats.text_options import TextOptions

_LF = ord("\n")
_GROWTH = 20  # of a block of blank lines, as it is read


class LinesReader(TextTableReader):
    schema = pa.schema([("line", pa.large_binary())])
    own_formats = ("lines",)

    def __init__(self, data: pa.Buffer, format: str, options: TextOptions, memory: HelperBudget) -> None:
        self._text, self._memory, self._options = np.frombuffer(data, np.uint8), memory, options
        self._step = max(1024, min(2 * MIB, memory.budget >> 10))
        self._blocks = range(0, data.size, self._step)
        self._is_ended = not data.size or self._text[-1] == _LF
        counts = memory.map(lambda at: np.count_nonzero(self._breaks(at)), self._blocks, self._step)
        self._lines_before = np.cumsum([0, *counts]).tolist()
        self.rows = self._lines_before[-1] + (not self._is_ended)

    def cell_bytes(self, columns: Sequence[int]) -> int:
        return (self._text.size + 8 * self.rows) * len(columns)

    def batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        cuts = self._cuts
        longest = int(np.diff(cuts).max(initial=0))
        return self._memory.map(self._batch, list(pairwise(cuts)), _GROWTH * min(longest, 2 * self._step) + 2 * longest)

    def typed(self, column: int, cells: pa.ChunkedArray, computed: bool) -> pa.ChunkedArray:
        """Text, if it all is."""
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.large_string())
        return cells

    def keeps_rows(self, format: str) -> bool:
        return format == "lines"

    def find_rows(self, columns: Sequence[int]) -> RowRanges:
        offsets = self.workspace.array(np.int64, self.rows + 1)
        offsets[0], offsets[-1] = 0, self._text.size + 1

        def note(block: int) -> None:
            first, last = self._lines_before[block : block + 2]
            offsets[1 + first : 1 + last] = np.flatnonzero(self._breaks(self._blocks[block])) + self._blocks[block] + 1

        self._memory.each(note, list(range(len(self._blocks))), _GROWTH * self._step)
        if self._is_ended:
            offsets[-1] = self._text.size
            return RowRanges(self._text, offsets)
        starts, stops = self.workspace.array(np.int64, self.rows), self.workspace.array(np.int64, self.rows)
        starts[:] = offsets[:-1]
        np.subtract(offsets[1:], 1, out=stops)
        self.workspace.release(offsets)
        return RowRanges(self._text, starts, stops, b"\n")

    def found_column(self, column: int, purpose: Purpose) -> pa.ChunkedArray:
        return self.workspace.keep(self.schema, self.batches([0]), self.cell_bytes([0]))[0]

    def cell_ranges(self, rows: RowRanges) -> RowRanges:
        if rows.stops is not None:
            return rows
        starts, stops = self.workspace.array(np.int64, self.rows), self.workspace.array(np.int64, self.rows)

        def note(first: int) -> None:
            part = slice(first, first + self._step)
            starts[part] = rows.starts[:-1][part]
            np.subtract(rows.starts[1:][part], 1, out=stops[part])

        self._memory.each(note, list(range(0, self.rows, self._step)), 0)
        return RowRanges(self._text, starts, stops)

    def finder(self, columns: Sequence[int]) -> None:
        return None

    def margins(self) -> tuple[int, int] | None:
        return (0, 0) if self._is_ended else None

    def write_rows(self, answer: AnswerRows, sink: Sink) -> None:
        if len(answer.schema) > 1:
            return write_lines(answer, "lines", self._options, sink, are_ended=True)
        for piece in answer.packed(0):
            sink.write(piece)

    def write_back(self, answer: AnswerRows, format: str, sink: Sink) -> None:
        write_lines(answer, format, self._options, sink)

    def _breaks(self, start: int) -> NDArray[np.bool_]:
        return np.equal(self._text[start : start + self._step], _LF)

    @cached_property
    def _cuts(self) -> list[int]:
        """After the first line that ends in each block."""
        counted = zip(self._blocks, pairwise(self._lines_before), strict=True)
        ends = (at + int(self._breaks(at).argmax()) + 1 for at, (first, last) in counted if at and first < last)
        return list(dict.fromkeys([0, *ends, self._text.size]))

    def _batch(self, span: tuple[int, int]) -> pa.RecordBatch:
        text = self._text[slice(*span)]
        is_kept = text != _LF
        ends = np.flatnonzero(~is_kept)
        ends = np.append(ends, text.size) if is_kept[-1] else ends
        offsets = np.append(0, ends - np.arange(ends.size))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text[is_kept])]
        return pa.record_batch([pa.Array.from_buffers(pa.large_binary(), ends.size, buffers)], self.schema)
