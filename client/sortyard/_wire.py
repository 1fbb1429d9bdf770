"""Python values to request bodies and queries, and answers back, without copying arrays."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from sortyard._errors import ServerError

JSON, NPY, NPZ, RAW = "application/json", "application/x-npy", "application/x-npz", "application/octet-stream"

LONGEST_NPY_HEADER = 1 << 17


@dataclass
class Payload:
    buffers: list[memoryview]
    media_type: str
    layout: dict[str, Any] = field(default_factory=dict)  # dtype and shape, if known: enough for a plan

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        for buffer in self.buffers:
            if piece := buffer[max(start, 0) : max(stop, 0)]:
                yield piece
            start, stop = start - len(buffer), stop - len(buffer)


@dataclass
class Answer:
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    body: NDArray[np.uint8]

    def json(self) -> Any:
        try:
            return json.loads(self.body.tobytes())
        except ValueError:
            raise ServerError("The answer is not JSON. Is that URL a Sortyard server?", self.status) from None


def query(options: Mapping[str, Any]) -> dict[str, str]:
    """None leaves an option out, but for `axis`, where it means what it does in NumPy."""
    return {name: _text(name, value) for name, value in options.items() if value is not None or name == "axis"}


def _text(name: str, value: Any) -> str:
    if name.endswith("dtype") and not isinstance(value, str):
        return str(np.dtype(value).name)
    if name in ("shape", "bits") and isinstance(value, tuple | list):
        return ("," if name == "shape" else ":").join(map(str, value))
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    if isinstance(value, np.floating):
        return repr(float(value))  # its own shortest form would be read back as another float64
    return str(value).lower() if value is None or isinstance(value, bool | np.bool_) else str(value)


def encode(data: Any) -> Payload:
    if isinstance(data, Payload):
        return data
    if isinstance(data, np.ndarray):
        return _encode_array(data)
    if isinstance(data, Mapping) and any(isinstance(column, np.ndarray) for column in data.values()):
        return _encode_table(data)
    if isinstance(data, list | tuple | dict):
        return Payload([memoryview(json.dumps(data, default=_plain_number).encode())], JSON)
    raise TypeError(f"expected a NumPy array, a list, a dict of either, or a Dataset, not {type(data).__name__}")


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"a list cannot hold {type(value).__name__}")


def _check(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.hasobject or hasattr(array, "mask"):
        raise TypeError("object arrays and masked arrays cannot be sent: pass numbers, or a list with None")
    return array


def _encode_array(array: NDArray[Any]) -> Payload:
    description = npy_format.header_data_from_array_1_0(_check(array))
    # In ASCII, since NumPy has no public writer for a header with other characters.
    text = ascii(description).encode()
    text += b" " * (-(len(text) + 13) % 64) + b"\n"
    header = npy_format.magic(2, 0) + len(text).to_bytes(4, "little") + text
    items = np.asarray(array).ravel("F" if description["fortran_order"] else "C").view(np.uint8)
    layout = {} if array.dtype.names else {"dtype": array.dtype.name, "shape": array.shape or (1,)}
    return Payload([memoryview(header), items.data], NPY, layout)


def _encode_table(table: Mapping[str, Any]) -> Payload:
    # Not numpy.savez, whose own argument names would clash with a column called "file".
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, column in table.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy_format.write_array(member, _check(np.asanyarray(column)), allow_pickle=False)
    return Payload([file.getbuffer()], NPZ)


def read_npy_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether in Fortran order, the type, and where the items start."""
    file = io.BytesIO(head)
    first = npy_format.read_magic(file) == (1, 0)
    read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
    return *read(file, max_header_size=LONGEST_NPY_HEADER), file.tell()


def _with_floats(value: Any) -> Any:
    """JSON spells these three in quotes. As on the server, they are numbers in a column with no other text."""
    if isinstance(value, dict):
        return {name: _with_floats(column) for name, column in value.items()}
    if not isinstance(value, list):
        return value
    rows = [value]
    while any(row and isinstance(row[0], list) for row in rows):
        rows = [inner for row in rows for inner in row]
    texts = {item for row in rows if str in set(map(type, row)) for item in row if type(item) is str}
    if texts and texts <= {"NaN", "Infinity", "-Infinity"}:
        for row in rows:
            row[:] = [float(item) if type(item) is str else item for item in row]
    return value


def decode(answer: Answer) -> Any:
    body, headers = answer.body, answer.headers
    if body[:6].tobytes() == npy_format.MAGIC_PREFIX and "sortyard-dtype" not in headers:
        shape, fortran, dtype, start = read_npy_header(body[:LONGEST_NPY_HEADER].tobytes())
        return np.ndarray(shape, dtype, body, start, order="F" if fortran else "C")
    if headers.get("content-type") == JSON:
        return _with_floats(answer.json())
    if headers.get("content-type") == NPZ:
        return dict(np.load(io.BytesIO(body.data)))
    if "sortyard-dtype" not in headers:
        return body
    shape = tuple(map(int, headers["sortyard-shape"].split(",")))
    first = np.ndarray(shape, headers["sortyard-dtype"], body)
    if "sortyard-value-dtype" not in headers:
        return first
    second = np.ndarray(shape, headers["sortyard-value-dtype"], body, first.itemsize * prod(shape))
    return first, np.require(second, requirements="A")
