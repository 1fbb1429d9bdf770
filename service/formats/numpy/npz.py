"""A .npz is a zip archive of .npy files: a table's columns, or ragged rows and their boundaries."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gpu.memory.units import KIB, MIB
from gpu.tasks import width
from service.core.errors import Problem, quote
from service.formats.buffer_file import BufferFile
from service.formats.numpy import npy
from service.formats.schema import (
    ArrayOptions,
    Column,
    ColumnOffsets,
    Ragged,
    Schema,
    boundaries,
    check_column_count,
    shown_rows,
    shown_spans,
)

_CHUNK = MIB
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


def _malformed(reason: object) -> Problem:
    return Problem("malformed_input", f"Not a valid .npz file: {reason}. Write it with numpy.savez.")


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise _malformed(quote(str(error))) from None


class Archive:
    """Reads only headers at first, so an archive that would expand too far is refused unread."""

    def __init__(self, body: memoryview) -> None:
        with _damage_reported():
            self._zip = zipfile.ZipFile(BufferFile(body))
        members = self._zip.infolist()
        check_column_count(len(members))
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self._members) < len(members):
            raise _malformed("two arrays have the same name")
        self.names = list(self._members)

    def header(self, name: str) -> npy.Header:
        member = self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _malformed("it is compressed with something other than deflate")
        with _damage_reported(), self._zip.open(member) as file:
            header = file.read(npy.PREAMBLE_BYTES)
            header += file.read(npy.header_size(header) - len(header))
        array = npy.checked_header(header)
        if member.file_size != len(header) + prod(array.shape) * array.dtype.itemsize:
            raise _malformed(f"{quote(member.filename)} is not as long as its header says")
        return array

    def chunks(self, name: str, size: int, chunk: int = _CHUNK) -> Iterator[bytes]:
        """The last `size` bytes of a member."""
        member = self._members[name]
        with _damage_reported(), self._zip.open(member) as file:
            file.read(member.file_size - size)
            while size:
                if len(data := file.read(min(chunk, size))) < min(chunk, size):
                    raise _malformed(f"{quote(member.filename)} is cut short")
                size -= len(data)
                yield data


class NpzArrayReader:
    """Of ragged rows."""

    @staticmethod
    def working_bytes(body: memoryview) -> int:
        return 8 * MIB

    def __init__(self, body: memoryview, options: ArrayOptions) -> None:
        self._archive = Archive(body)
        arrays = {name: self._describe(name) for name in self._archive.names}
        self.schema = _ragged(arrays, options.offsets or "")

    def _describe(self, name: str) -> Schema:
        array = self._archive.header(name).schema()
        if array.records:
            raise Problem("unsupported_type", f"{quote(name)} holds records. Send it as a .npy file.")
        return array

    def fill(self, arena: memoryview, base: int) -> None:
        schema = self.schema
        for column, offsets in zip(schema.columns, schema.column_offsets(base), strict=True):
            position = offsets.values
            for data in self._archive.chunks(column.name, offsets.nulls - offsets.values):
                arena[position : position + len(data)] = data
                position += len(data)
        if schema.ragged:
            self._fill_boundaries(schema.ragged, boundaries(arena, schema.boundaries_at(base), schema.ragged))

    def _fill_boundaries(self, ragged: Ragged, target: NDArray[np.int64]) -> None:
        """The kernels trust these, so they are checked here."""
        position, rising = 0, True
        for data in self._archive.chunks(ragged.name, target.size * width(ragged.dtype)):
            found = np.frombuffer(data, ragged.dtype)
            target[position : position + found.size] = found
            run = target[max(position - 1, 0) : position + found.size]
            rising = rising and bool((run[1:] >= run[:-1]).all())
            position += found.size
        if not rising or target[0] != 0 or target[-1] != self.schema.count:
            detail = (
                f"{quote(ragged.name)} must run from 0 to {self.schema.count:,}, the number of items, and never fall."
            )
            raise Problem("malformed_input", detail)


def _ragged(arrays: dict[str, Schema], name: str) -> Schema:
    if name not in arrays or len(arrays) != 2:
        raise Problem(
            "invalid_option", f"offsets must name one of exactly two arrays, and the file has {quote(list(arrays))}."
        )
    offsets = arrays.pop(name)
    [(values_name, values)] = arrays.items()
    dtype = offsets.columns[0].dtype
    if len(values.shape) != 1 or len(offsets.shape) != 1 or not offsets.count or dtype[1] not in "iu":
        raise Problem(
            "unsupported_type", "Ragged rows are a flat array, and a flat array of one or more integer offsets."
        )
    column = Column(values_name, values.columns[0].dtype)
    return Schema("array", values.shape, (column,), ragged=Ragged(offsets.count - 1, name, dtype))


def size_bound(schema: Schema) -> int:
    names = [part.name for part in (*schema.columns, schema.ragged) if part]
    return schema.size + sum(2 * KIB + 2 * len(name.encode()) for name in names)


def working_bytes(schema: Schema) -> int:
    return 4 * MIB


def write(
    schema: Schema, arena: memoryview, layout: list[ColumnOffsets], edges: NDArray[np.int64] | None, out: BufferFile
) -> None:
    ragged, shape = schema.ragged, schema.shape
    with zipfile.ZipFile(out, "w") as archive:
        if ragged and edges is not None:
            shown = 0
            with _member(archive, ragged.name, ragged.dtype, (ragged.shown.length + 1,)) as file:
                file.write(bytes(width(ragged.dtype)))
                for starts, stops in shown_rows(edges, ragged):
                    ends = shown + np.cumsum(stops - starts)
                    file.write(ends.astype(ragged.dtype).tobytes())
                    shown = int(ends[-1])
            shape = (shown,)
        for column, offsets in zip(schema.columns, layout, strict=True):
            size = width(column.dtype)
            items = arena[offsets.values : offsets.values + schema.count * size]
            with _member(archive, column.name, column.dtype, shape) as file:
                if ragged and edges is not None and (shape != schema.shape or ragged.window):
                    file.writelines(items[start * size : stop * size] for start, stop in shown_spans(edges, ragged))
                else:
                    file.write(items)


def _member(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    file = archive.open(f"{name}.npy", "w", force_zip64=True)
    file.write(npy.write_header(repr(dtype), shape))
    return file
