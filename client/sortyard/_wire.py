"""Python values to request bodies, and answers back, without copying arrays."""

import io
import json
import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from sortyard import _arrays, _formats, _tables
from sortyard._errors import ServerError
from sortyard._literals import retry_parse

JSON, NPY, NPZ, RAW, ARROWS = (_formats.MEDIA_TYPES[name] for name in ("json", "npy", "npz", "raw", "arrows"))

LONGEST_NPY_HEADER = 1 << 17
_ALIGNMENT = 64  # what Arrow prefers


@dataclass
class Payload:
    buffers: list[memoryview]
    media_type: str
    layout: dict[str, Any] = field(default_factory=dict)  # dtype and shape, if known: enough for a plan
    needs_layout: bool = False  # the bytes do not show it, so it goes in the query

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(map(len, self.buffers))]
        self.size = self._starts[-1]

    def described(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**self.layout, **options} if self.needs_layout else options

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        for at in range(bisect_right(self._starts, start) - 1, len(self.buffers)):
            if (offset := self._starts[at]) >= stop:
                return
            if piece := self.buffers[at][max(start - offset, 0) : stop - offset]:
                yield piece


@dataclass
class Answer:
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    body: NDArray[np.uint8]

    @property
    def format(self) -> str | None:
        return _formats.BY_MEDIA_TYPE.get(self.headers.get("content-type", "").partition(";")[0].strip().lower())

    def json(self) -> Any:
        try:
            return json.loads(self.body.tobytes())
        except ValueError:
            raise ServerError("The answer is not JSON. Is that URL a Sortyard server?", self.status) from None


def new_body(size: int) -> NDArray[np.uint8]:
    """Aligned, so that the arrays in it can be used where they lie."""
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def body_of(content: bytes) -> NDArray[np.uint8]:
    body = new_body(len(content))
    body.data[:] = content
    return body


def encode(data: Any) -> Payload:
    if isinstance(data, Payload):
        return data
    if isinstance(data, np.ndarray) or _arrays.is_tensor(data):
        return _encode_array(_arrays.as_numpy(data))
    if isinstance(data, Mapping) and any(isinstance(column, np.ndarray) for column in data.values()):
        return _encode_table(data)
    if isinstance(data, list | tuple | dict):
        return Payload([memoryview(json.dumps(data, default=_plain_number).encode())], JSON)
    if _tables.library_of(data):
        return Payload(_tables.write(data), ARROWS)
    raise TypeError(
        "expected a NumPy array, a list, a dict of either, a table or column of pyarrow, pandas or Polars, "
        f"or a Dataset, not {type(data).__name__}"
    )


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"a list cannot hold {type(value).__name__}")


def _check(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.hasobject or hasattr(array, "mask"):
        raise TypeError("object arrays and masked arrays cannot be sent: pass numbers, or a list with None")
    return array


def _encode_array(array: NDArray[Any]) -> Payload:
    if _arrays.is_bfloat16(array.dtype):
        bits = array.view(np.uint16).ravel().view(np.uint8)
        return Payload([bits.data], RAW, {"dtype": "bfloat16", "shape": array.shape or (1,)}, needs_layout=True)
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

    def parse() -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
        file = io.BytesIO(head)
        first = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        return *read(file, max_header_size=LONGEST_NPY_HEADER), file.tell()

    return retry_parse(parse)


def _with_floats(value: Any) -> Any:
    """JSON spells these three in quotes. As on the server, they are numbers in a column with no other text."""
    if isinstance(value, dict):
        return {name: _with_floats(column) for name, column in value.items()}
    if not isinstance(value, list):
        return value
    if value and all(type(item) is dict for item in value):
        return _records_with_floats(value)
    rows, with_text = [value], []
    for row in rows:
        kinds = set(map(type, row))
        rows += [item for item in row if type(item) is list] if list in kinds else []
        with_text += [row] if str in kinds else []
    if all(item in ("NaN", "Infinity", "-Infinity") for row in with_text for item in row if type(item) is str):
        for row in with_text:
            row[:] = [float(item) if type(item) is str else item for item in row]
    return value


def _records_with_floats(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    holders: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        for name in record:
            holders.setdefault(name, []).append(record)
    for name, having in holders.items():
        for record, item in zip(having, _with_floats([record[name] for record in having]), strict=True):
            record[name] = item
    return records


def _records(content: bytes) -> list[Any]:
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    lines = content.decode(json.detect_encoding(content)).split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def decode(answer: Answer) -> Any:
    body, headers, format = answer.body, answer.headers, answer.format
    is_untyped = format == "raw" and "sortyard-dtype" not in headers  # a dataset can be
    if format == "npy" or (is_untyped and body[:6].tobytes() == npy_format.MAGIC_PREFIX):
        shape, fortran, dtype, start = read_npy_header(body[:LONGEST_NPY_HEADER].tobytes())
        return np.ndarray(shape, dtype, body, start, order="F" if fortran else "C")
    if format in ("json", "jsonl"):
        return _with_floats(answer.json() if format == "json" else _records(body.tobytes()))
    if format == "npz":
        return retry_parse(lambda: dict(np.load(io.BytesIO(body.data))))
    if format in _formats.COLUMNAR:
        return _tables.read(body.data, format)
    if format in ("csv", "tsv", "lines"):
        return body.tobytes()
    if "sortyard-dtype" not in headers:
        return body
    shape = tuple(map(int, headers["sortyard-shape"].split(",")))
    first = np.ndarray(shape, _arrays.dtype_named(headers["sortyard-dtype"]), body)
    if "sortyard-value-dtype" not in headers:
        return first
    second = np.ndarray(shape, _arrays.dtype_named(headers["sortyard-value-dtype"]), body, first.itemsize * prod(shape))
    return first, np.require(second, requirements="A")
