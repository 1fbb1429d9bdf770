"""Tables as .npz: a zip archive with one .npy file for each column."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from gpu.memory.units import KIB, MIB
from gpu.tasks import width
from service.errors import Problem, quote
from service.formats import npy
from service.formats.buffer_file import BufferFile
from service.formats.schema import MAX_COLUMNS, Column, Schema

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


class NpzReader:
    """Reads only headers at first, so an archive that would expand too far is refused unread."""

    @staticmethod
    def working_bytes(body: memoryview) -> int:
        return 8 * MIB

    def __init__(self, body: memoryview) -> None:
        with _damage_reported():
            self._archive = zipfile.ZipFile(BufferFile(body))
            members = self._archive.infolist()
            if not 0 < len(members) <= MAX_COLUMNS:
                raise Problem("unsupported_type", f"A table needs from 1 to {MAX_COLUMNS} columns.")
            arrays = {member.filename.removesuffix(".npy"): self._describe(member) for member in members}
        if len(arrays) < len(members):
            raise _malformed("two arrays have the same name")
        shapes = {array.shape for array in arrays.values()}
        if len(shapes) > 1 or len(min(shapes)) != 1:
            found = quote({name: array.shape for name, array in arrays.items()})
            raise Problem("unsupported_type", f"A table's columns must be flat and of one length, not {found}.")
        columns = tuple(Column(name, array.columns[0].dtype) for name, array in arrays.items())
        self.schema = Schema("table", shapes.pop(), columns)

    def _describe(self, member: zipfile.ZipInfo) -> Schema:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _malformed("it is compressed with something other than deflate")
        with self._archive.open(member) as file:
            header = file.read(npy.PREAMBLE_BYTES)
            header += file.read(npy.header_size(header) - len(header))
        array = npy.parse_header(header)
        if member.file_size != len(header) + array.size:
            raise _malformed(f"{quote(member.filename)} is not as long as its header says")
        return array

    def fill(self, arena: memoryview, base: int) -> None:
        with _damage_reported():
            for member, place in zip(self._archive.infolist(), self.schema.places(base), strict=True):
                position, end = place.values, place.nulls
                with self._archive.open(member) as file:
                    file.read(member.file_size - (end - position))
                    while data := file.read(min(_CHUNK, end - position)):
                        arena[position : position + len(data)] = data
                        position += len(data)
                if position != end:
                    raise _malformed(f"{quote(member.filename)} is cut short")


def size_bound(schema: Schema) -> int:
    return schema.size + sum(2 * KIB + 2 * len(column.name.encode()) for column in schema.columns)


def write(schema: Schema, arena: memoryview, base: int, out: BufferFile) -> None:
    with zipfile.ZipFile(out, "w") as archive:
        for column, place in zip(schema.columns, schema.places(base), strict=True):
            end = place.values + schema.count * width(column.dtype)
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as file:
                file.write(npy.write_header(column.dtype, schema.shape))
                file.write(arena[place.values : end])
