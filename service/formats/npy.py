"""The header of a .npy file. Its items are used where they lie."""

import io
import warnings
from functools import lru_cache

from numpy.lib import format as npy_format

from service.errors import Problem
from service.formats.media import NPY_MAGIC
from service.formats.schema import Schema, array_schema, check_dtype, is_valid_shape

PREAMBLE_BYTES = 12
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


def _malformed(reason: str) -> Problem:
    return Problem("malformed_input", f"Not a valid .npy file: {reason}. Write it with numpy.save.")


def header_size(preamble: bytes) -> int:
    if not preamble.startswith(NPY_MAGIC) or len(preamble) < PREAMBLE_BYTES:
        raise _malformed("it does not start as one")
    if preamble[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise _malformed("its version is unknown")
    end = 10 if preamble[6] == 1 else 12
    size = end + int.from_bytes(preamble[8:end], "little")
    if not PREAMBLE_BYTES <= size <= _MAX_HEADER_BYTES:
        raise _malformed(f"its header claims {size:,} bytes")
    return size


@lru_cache(maxsize=256)
def parse_header(header: bytes) -> Schema:
    read = npy_format.read_array_header_1_0 if header[6] == 1 else npy_format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read(io.BytesIO(header[8:]))
    except Exception:  # the header is a Python literal, and its parser raises many things
        raise _malformed("its header is cut short or cannot be read") from None
    if not is_valid_shape(shape):
        raise _malformed("its shape is impossible")
    return array_schema(check_dtype(dtype), tuple(map(int, shape)), fortran)


@lru_cache(maxsize=256)
def write_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()
