"""Tables of every kind of column, and the contract's answers for them in plain Python."""

import io
import math
import operator
import random
from decimal import Context, Decimal
from functools import cmp_to_key

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import data

EXACT = Context(prec=200)
WORDS = [
    "",
    "a",
    "a\0",
    "a\0b",
    "Z",
    "z",
    "é",
    "\uff5e",
    "\U0001f600",
    "twelve bytes",
    "twelve bytes\0",
    "thirteen byte",
]
LONG_WORDS = [
    f"samestart_0123456789_{middle}{end}" for middle in ("", "x" * 15, "x" * 40) for end in ("", "a", "b", "\0")
]


def _numbers(dtype, type=None):
    def make(count, seed):
        x = data.make(dtype, count, random.Random(seed).choice(["special", "few", "small"]), seed)
        return pa.array(x).view(type or pa.from_numpy_dtype(x.dtype))

    return make


def _choices(values, type):
    return lambda count, seed: pa.array(random.Random(seed).choices(values, k=count), type)


def _decimals(type):
    most = 10**type.precision - 1
    units = [0, 1, -1, most, -most, *(sign * min(2**bits, most) for bits in (31, 63, 64, 127, 128) for sign in (1, -1))]
    return _choices([EXACT.scaleb(Decimal(unit), -type.scale) for unit in units], type)


def _dictionary(values, ordered=False):
    return lambda count, seed: pa.DictionaryArray.from_arrays(
        _choices(range(len(values)), pa.int8())(count, seed), values, ordered=ordered
    )


KEYS = {
    **{dtype: _numbers(dtype) for dtype in ("i1", "u2", "i4", "u8", "f2", "f4", "f8")},
    "bool": _choices([False, True], pa.bool_()),
    "timestamp": _numbers("i8", pa.timestamp("ns", "Europe/Paris")),
    "date": _numbers("i4", pa.date32()),
    "duration": _numbers("i8", pa.duration("ms")),
    "time": _choices([0, 1, 86_399], pa.time32("s")),
    "short text": _choices(WORDS[:-2], pa.string()),
    "text": _choices(WORDS + LONG_WORDS, pa.large_string()),
    "text view": _choices(WORDS + LONG_WORDS, pa.string_view()),
    "binary": _choices([b"", b"\0", b"\xff", b"\x7f" * 13, b"\x80" * 13], pa.binary()),
    "fixed binary": _choices([b"\0\0\0", b"\xff\0\0", b"\0\0\xff"], pa.binary(3)),
    "uuid": lambda count, seed: pa.ExtensionArray.from_storage(
        pa.uuid(), _choices([bytes(16), bytes(15) + b"\1", b"\xff" * 16], pa.binary(16))(count, seed)
    ),
    **{str(type): _decimals(type) for type in (pa.decimal32(9, 2), pa.decimal128(38, 3), pa.decimal256(76, 0))},
    "dictionary": _dictionary(pa.array([*reversed(LONG_WORDS), None, "a", "", "a"])),
    "numbers' dictionary": _dictionary(pa.array([5.0, None, -0.0, math.nan, 0.0])),
    "ordered dictionary": _dictionary(pa.array(["low", "medium", None, "high"]), ordered=True),
    "null": lambda count, seed: pa.nulls(count),
}
CARRIED = {
    "list": _choices([[], [1, None], [3, 2, 1]], pa.list_(pa.int16())),
    "struct": _choices(
        [{"a": 1, "b": ["x"]}, {"a": None, "b": None}], pa.struct([("a", pa.int8()), ("b", pa.list_(pa.string_view()))])
    ),
    "map": _choices([[], [("k", 1)]], pa.map_(pa.string(), pa.int32())),
    "interval": _choices([(1, 2, 3), (0, 0, -1)], pa.month_day_nano_interval()),
}


def column(kind, count, seed=0, nulls=False):
    """Its nulls hide values of all sorts."""
    array = (KEYS | CARRIED)[kind](count, seed)
    if not nulls or kind == "null" or not count:
        return array
    validity = pa.array(np.random.default_rng(seed).random(count) < 0.8).buffers()[1]
    if pa.types.is_dictionary(array.type):
        indices = pa.Array.from_buffers(array.indices.type, count, [validity, array.indices.buffers()[1]])
        return pa.DictionaryArray.from_arrays(indices, array.dictionary, ordered=array.type.ordered)
    if kind in CARRIED or kind == "uuid":
        return pa.array(
            [item if random.Random(seed + at).random() < 0.8 else None for at, item in enumerate(array.to_pylist())],
            array.type,
        )
    return pa.Array.from_buffers(array.type, count, [validity, *array.buffers()[1:]])


def arrows(table, batch_rows=None, **options):
    file = io.BytesIO()
    with pa.ipc.new_stream(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, batch_rows)
    return file.getvalue()


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def read(response):
    assert response.status_code == 200, response.text
    kind, buffer = response.headers["content-type"].rpartition(".")[2], pa.py_buffer(response.content)
    table = (
        pq.read_table(buffer)
        if kind == "parquet"
        else {"stream": pa.ipc.open_stream, "file": pa.ipc.open_file}[kind](buffer).read_all()
    )
    return table


def items(column, declared_order=False):
    """Python values that compare as the column's do. Times are counts, since Python's cannot hold them all."""
    found = []
    for chunk in getattr(column, "chunks", [column]):
        if isinstance(chunk, pa.ExtensionArray):
            found += items(chunk.storage)
        elif pa.types.is_dictionary(chunk.type):
            values = items(chunk.dictionary)
            if declared_order and chunk.type.ordered:
                values = [None if value is None else place for place, value in enumerate(values)]
            found += [None if at is None else values[at] for at in chunk.indices.to_pylist()]
        elif pa.types.is_struct(chunk.type):  # its fields may share a name
            fields = zip(*map(items, chunk.flatten()), strict=True)
            found += [row if valid else None for row, valid in zip(fields, chunk.is_valid().to_pylist(), strict=True)]
        elif pa.types.is_temporal(chunk.type) and not pa.types.is_interval(chunk.type):
            found += chunk.view(pa.int32() if chunk.type.bit_width == 32 else pa.int64()).to_pylist()
        else:
            found += chunk.to_pylist()
    return found


def _compare(a, b):
    a, b = (x.encode() if isinstance(x, str) else x for x in (a, b))
    return (a != a) - (b != b) or (a > b) - (a < b)


def argsort(keys, descending=(), nulls_first=()):
    """`keys` are lists of items; the others are positions among them."""

    def compare(row, other):
        for place, key in enumerate(keys):
            a, b = key[row], key[other]
            if a is None or b is None:
                sign = ((a is None) - (b is None)) * (-1 if place in nulls_first else 1)
            else:
                sign = _compare(a, b) * (-1 if place in descending else 1)
            if sign:
                return sign
        return 0

    return sorted(range(len(keys[0])), key=cmp_to_key(compare))


def group_of(keys, row):
    return tuple("NaN" if key[row] != key[row] else key[row] for key in keys)


def scan(values, groups=(), op="sum", exclusive=False, reverse=False, initial=None):
    combine = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max}[op]
    if op == "sum" and any(isinstance(value, Decimal) for value in values):
        combine = EXACT.add
    totals, results = {}, [None] * len(values)
    for row in range(len(values))[:: -1 if reverse else 1]:
        if values[row] is not None:
            before = totals.get(group := group_of(groups, row), initial)
            totals[group] = values[row] if before is None else combine(before, values[row])
            results[row] = before if exclusive else totals[group]
    return results


def assert_rows(got, table, order):
    """By `repr`, which tells zeros apart and takes NaN for itself."""
    assert got.schema == table.schema
    for got_column, source in zip(got.columns, table.columns, strict=True):
        source = items(source)
        assert list(map(repr, items(got_column))) == [repr(source[row]) for row in order]
