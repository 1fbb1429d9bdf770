"""Generated input, and slices of results."""

import time

import numpy as np
import pytest

from tests.support import data, reference
from tests.support.reference import assert_same_bits
from tests.support.server import load, npz, problem

COUNT = 2500


def split_mix(seed, count):
    for _ in range(count):
        word = seed = (seed + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        yield word ^ word >> 31


def made(server, pattern, dtype, count=COUNT, **options):
    """A sort of rows of one item changes nothing."""
    return server.sort(None, generate=pattern, dtype=np.dtype(dtype).name, shape=f"{count},1", **options).ravel()


@pytest.mark.parametrize("dtype", data.DTYPES)
def test_the_same_items_on_every_device(server, dtype):
    dtype = np.dtype(dtype)
    assert_same_bits(made(server, "ones", dtype), np.ones(COUNT, "i8").astype(dtype))
    assert_same_bits(
        made(server, "iota", dtype), (np.arange(COUNT) % (2 if dtype.kind == "b" else COUNT)).astype(dtype)
    )
    words = list(split_mix(2**64 - 5, COUNT))
    if dtype.kind == "f":
        bits = {2: 11, 4: 24, 8: 53}[dtype.itemsize]
        expected = np.array([(word >> 64 - bits) / 2**bits for word in words], dtype)
    else:
        bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
        expected = np.array([word >> 64 - bits for word in words], f"u{dtype.itemsize}").view(dtype)
    assert_same_bits(made(server, "random", dtype, seed=2**64 - 5), expected)


def test_the_generators_published_first_words(server):
    assert made(server, "random", "u8", 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_generated_arrays_take_every_option(server):
    x, query = (
        made(server, "random", "i2", 600).reshape(20, 30),
        {"generate": "random", "dtype": "int16", "shape": "20,30"},
    )
    assert_same_bits(server.sort(None, axis=0, **query), np.sort(x, 0))
    assert_same_bits(server.sort(None, axis=0, algorithm="quick", **query), np.sort(x, 0))
    assert server.post("scan", None, axis="none", format="json", **query).json() == np.cumsum(x).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"generate": "iota", "dtype": "int8"},
        {"generate": "iota", "dtype": "int8", "shape": 2**48 + 1},
        {"generate": "iota", "dtype": "int8", "shape": 1, "seed": 1},
        {"generate": "iota", "dtype": "int8", "shape": 1, "path": "x"},
        {"generate": "iota", "dtype": "int8", "shape": 1, "value_dtype": "int8"},
        {"generate": "zeros", "dtype": "int8", "shape": 1},
        *(
            {"generate": "ones", "dtype": "int8", "shape": 1, "slice": part}
            for part in ["3", "::0", "a:", "1:2:3:4", ""]
        ),
    ],
)
def test_bad_options(plain, options):
    problem(plain.post("sort", None, **options), 422, "invalid_option")


def test_generate_takes_no_body(plain):
    problem(plain.post("sort", "[1]", generate="ones", dtype="int8", shape=1), 422, "invalid_option")


SLICES = [":", "2:", ":-2", "::-1", "5:1:-2", "1::3", "3:3", "-1000:1000", f"::{10**25}", "100:"]


@pytest.mark.parametrize("text", SLICES)
def test_slices_are_pythons(server, text):
    part = slice(*(int(bound) if bound else None for bound in text.split(":")))
    x = data.make("i4", 42).reshape(7, 6)
    assert_same_bits(server.sort(x, slice=text), np.sort(x)[part])
    assert_same_bits(server.sort(x, axis=0, limit=5, output="indices", slice=text), np.argsort(x, 0)[:5][part])
    assert_same_bits(server.scan(x, axis="none", slice=text), np.cumsum(x)[part])
    assert server.post("scan", "[1,null,2,3,null,4]", slice=text).json() == [1, None, 3, 6, None, 10][part]
    table = server.post("sort", '{"k":[3,1,2,0],"v":["c","a",null,"z"]}', by="k", slice=text).json()
    assert table == {"k": [0, 1, 2, 3][part], "v": ["z", "a", None, "c"][part]}
    assert server.post("sort", "[[2,1],[],[5,4,3],[6]]", slice=text).json() == [[1, 2], [], [3, 4, 5], [6]][part]
    rows = [[1, 3], [], [3, 7, 12], [6]][part]
    got = server.scan(npz(x=np.arange(1, 7), o=np.array([0, 2, 2, 5, 6])), offsets="o", slice=text)
    assert (got["x"].tolist(), np.diff(got["o"]).tolist()) == (
        [item for row in rows for item in row],
        list(map(len, rows)),
    )


def test_a_sliced_scan_runs_in_bounded_memory_and_computes_every_item(start, backend):
    count, budget = {"cpu": (3_000_000, 8), "emulated": (400_000, 4), "cuda": (2**33, 256)}[backend]
    server = start(backend, device_memory_limit=budget << 20, host_memory_limit="1MiB")
    query = {"dtype": "int64", "shape": count, "overflow": "wrap", "slice": f"::-{count // 100 + 1}"}
    expected = np.array([n * (n + 1) // 2 % 2**64 for n in range(count)[:: -(count // 100 + 1)]], "u8").view("i8")
    assert_same_bits(server.scan(None, generate="iota", **query), expected)
    plan = server.plan("scan", generate="iota", **query | {"shape": 2**48, "slice": "-1:"})
    assert (plan["fits"], plan["max_items"], plan["algorithm"]) == (True, 2**48, "pieces")
    rows = server.scan(None, generate="ones", dtype="int8", shape=f"{count // 1000},1000", slice="-1:")
    assert_same_bits(rows, np.arange(1, 1001)[None])
    response = server.post(
        "scan", None, generate="ones", dtype="int8", shape=count, slice=":1", initial=2**63 - count + 7
    )
    assert problem(response, 422, "overflow")["index"] == count - 8


def test_an_endless_scan_obeys_the_deadline(start, backend):
    server = start(backend, job_timeout=0.5, device_memory_limit="4MiB")
    pid, started = server.worker_pid(), time.monotonic()
    problem(server.post("scan", None, generate="ones", dtype="int8", shape=2**48, slice="-1:"), 504, "timeout")
    server.wait_idle()
    assert load(server.post("scan", np.ones(2, "i8"))).tolist() == [1, 2]
    assert server.worker_pid() == pid and time.monotonic() - started < 15


def test_a_sorted_random_array(server):
    x = made(server, "random", "f4", seed=3)
    got = server.sort(None, generate="random", dtype="float32", shape=COUNT, seed=3, output="both", slice="-5:")
    assert_same_bits(got["indices"], reference.argsort(x)[-5:])


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_every_operation_sees_the_same_items(server, dtype):
    made = {"generate": "random", "dtype": dtype, "shape": 40_000}
    items = load(server.post("scan", None, op="fill", **made))
    np.testing.assert_array_equal(np.sort(items), load(server.post("sort", None, **made)))
    assert load(server.post("quantile", None, q=0.3, method="lower", **made)) == np.sort(items)[11_999]
    assert server.post("sort", None, output="check", **made).json()["index"] == np.argmax(items[1:] < items[:-1]) + 1
