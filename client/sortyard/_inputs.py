"""Local files as a request's body. They are mapped, so none is held in memory."""

import mmap
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from sortyard import _arrays, _formats, _wire

_CURLS_DEFAULT_TYPE = "application/x-www-form-urlencoded"
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # spaces and byte order marks, in any encoding


@contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    """A regular file that holds just the input. A pipe cannot be read in parallel, or twice, so it is copied."""
    with open(os.dup(sys.stdin.fileno()) if name == "-" else name, "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not file.tell():
            yield file
            return
        with TemporaryFile() as spool:
            shutil.copyfileobj(file, spool, 1 << 20)
            spool.flush()
            yield spool


def read(name: str, options: Mapping[str, Any]) -> _wire.Payload:
    if os.path.isdir(name):
        raise ValueError(
            f"{name} is a folder, which cannot be sent: put it under the server's data root, and give path"
        )
    with opened(name) as file:
        return mapped(file, name, options)


def mapped(file: BinaryIO, name: str, options: Mapping[str, Any]) -> _wire.Payload:
    format = _formats.of_name(name)
    if _formats.compression_of(name) and (format == "raw" or (not format and "dtype" in options)):
        raise ValueError(f"{name} is compressed, which raw bytes may not be: decompress it first")
    is_empty = not os.fstat(file.fileno()).st_size
    view = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    media_type = _formats.MEDIA_TYPES[format] if format else _wire.RAW
    if not format and "dtype" in options and bytes(view[:256]).lstrip(_BEFORE_JSON).startswith(b"["):
        media_type = _CURLS_DEFAULT_TYPE  # under which the server refuses a JSON list that dtype would make raw bytes
    return _wire.Payload([view], media_type, _layout(view, options) if format in (None, "npy", "raw") else {})


def extension_for(payload: _wire.Payload) -> str | None:
    """What tells a server as much as the media type does, if anything can."""
    format = _formats.BY_MEDIA_TYPE.get(payload.media_type)
    return format and f".{format}"


def format_of(payload: _wire.Payload, options: Mapping[str, Any]) -> str:
    """Roughly: all text that has no extension counts as CSV."""
    if (format := _formats.BY_MEDIA_TYPE.get(payload.media_type, "raw")) != "raw" or "dtype" in options:
        return format
    return _formats.of_content(bytes(payload.buffers[0][:8])) or "csv"


def _layout(view: memoryview, options: Mapping[str, Any]) -> dict[str, Any]:
    """What a plan needs. If the file is not what it seems, the server will say so."""
    with suppress(Exception):
        if "dtype" in options:
            types = [options[name] for name in ("dtype", "value_dtype") if name in options]
            return {"shape": len(view) // sum(_arrays.dtype_named(name).itemsize for name in types)}
        shape, _, dtype, _ = _wire.read_npy_header(bytes(view[: _wire.LONGEST_NPY_HEADER]))
        return {} if dtype.names else {"dtype": dtype.name, "shape": shape or (1,)}
    return {}
