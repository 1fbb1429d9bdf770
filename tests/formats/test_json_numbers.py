"""A JSON list of numbers is read as Python's own parser reads it, and written in digits that give it back."""

import json
import random

import numpy as np
import pytest

from service.core.errors import Problem
from service.formats import codec
from service.formats.schema import ArrayOptions


def through(body):
    """The items as they were read, and the JSON that they are written as."""
    reader = codec.open_reader("json", memoryview(body), ArrayOptions())
    schema = reader.schema
    arena = memoryview(bytearray(schema.size + codec.size_bound("json", schema)))
    reader.fill(arena, 0)
    size = codec.encode(codec.EncodeJob("json", schema, 0, (), schema.boundaries_at(0), schema.size), arena)
    return np.frombuffer(arena, schema.columns[0].dtype, schema.count), bytes(arena[schema.size :][:size])


def test_fractions_round_as_pythons_do():
    rng = random.Random(16)
    numbers = [f"{rng.getrandbits(rng.choice([8, 53, 64, 120]))}.5e{rng.randint(-370, 260)}" for _ in range(40_000)]
    body = f"[-0, -0.0, 4.9e-324, 2.4703282292062327e-324, 9007199254740993.0, {','.join(numbers)}]".encode()
    items, written = through(body)
    assert items.tobytes() == np.array(json.loads(body), float).tobytes() == np.array(json.loads(written)).tobytes()


@pytest.mark.parametrize(
    "items",
    [
        [2**64 - 1, 0],
        [-(2**63), 2**63 - 1],
        [None if n % 7 == 0 else n for n in range(40_000)],
        [[1], list(range(20_000)), [], [2, 3], list(range(17_000))],
    ],
)
def test_integers_come_back_as_they_were_sent(items):
    body = json.dumps(items, separators=(",", ":")).encode()
    assert through(body)[1] == body


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"])
def test_what_only_python_reads_is_still_read(encoding):
    assert through("[NaN, -Infinity, 1e999, 1]".encode(encoding))[1] == b'["NaN","-Infinity","Infinity",1.0]'
    assert through("[3, 1]".encode(encoding))[1] == b"[3,1]"


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        (b"[18446744073709551616]", "18446744073709551616, fits no 64-bit type"),
        (b"[-9223372036854775809]", "-9223372036854775809, fits no 64-bit type"),
        (b"[-1, 9223372036854775808]", "Item 1, 9223372036854775808, fits no 64-bit type"),
        (b"[0.5, 9007199254740993]", "Item 1, 9007199254740993, would be rounded"),
        (b"[0.5, 1" + b"0" * 400 + b"]", "is beyond any float"),
        (b"[1,]", "line 1 column"),
        (b'[1, {"a": 1, "a": 2}]', "appears twice"),
        (b"[" * 5000, "nested more than 64 levels"),
    ],
    ids=range(8),
)
def test_refusals_name_their_cause(body, detail):
    with pytest.raises(Problem) as refusal:
        through(body)
    assert detail in refusal.value.detail
