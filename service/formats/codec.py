"""The formats that need real decoding, behind one interface. Raw and .npy data need none."""

from typing import Protocol, cast

from msgspec import Struct

from service.formats.buffer_file import BufferFile
from service.formats.registry import FORMATS, FormatName, load
from service.formats.schema import ArrayOptions, Schema, boundaries

_READERS = {name: load(format.array_codec.reader) for name, format in FORMATS.items() if format.array_codec}
_WRITERS = {name: load(format.array_codec.writer) for name, format in FORMATS.items() if format.array_codec}


class ArrayReader(Protocol):
    schema: Schema

    def fill(self, arena: memoryview, base: int) -> None:
        """Writes the columns, packed as the schema says."""


class EncodeJob(Struct, frozen=True):
    format: FormatName
    schema: Schema
    base: int
    # These stay with the input: each column's words, and the boundaries of ragged rows.
    words: tuple[int, ...]
    boundaries: int
    target: int


def reading_bytes(format: FormatName, body: memoryview) -> int:
    return int(_READERS[format].working_bytes(body))


def open_reader(format: FormatName, body: memoryview, options: ArrayOptions) -> ArrayReader:
    return cast(ArrayReader, _READERS[format](body, options))


def size_bound(format: FormatName, schema: Schema) -> int:
    return int(_WRITERS[format].size_bound(schema))


def writing_bytes(format: FormatName, schema: Schema) -> int:
    return int(_WRITERS[format].working_bytes(schema))


def encode(job: EncodeJob, arena: memoryview) -> int:
    """Returns the number of bytes written."""
    out = BufferFile(arena[job.target : job.target + size_bound(job.format, job.schema)])
    layout = job.schema.column_offsets(job.base)
    for position, words in enumerate(job.words[: len(layout)]):
        layout[position] = layout[position]._replace(words=words)
    edges = boundaries(arena, job.boundaries, job.schema.ragged) if job.schema.ragged else None
    _WRITERS[job.format].write(job.schema, arena, layout, edges, out)
    return out.tell()
