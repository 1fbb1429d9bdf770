"""op=count, op=fill and output=totals of arrays, beside a plain loop."""

import numpy as np
import pytest

from tests.support.server import load, problem

JSON = {"content-type": "application/json"}


def by_loop(row, op, reverse):
    found, latest, count = [], None, 0
    for item in row[::-1] if reverse else row:
        count += item == item or row.dtype.kind == "f"
        latest = item if item == item or latest is None else latest
        found.append(count if op == "count" else latest)
    return np.array(found[::-1] if reverse else found, np.int64 if op == "count" else row.dtype)


def with_gaps(dtype, shape):
    rng = np.random.default_rng(0)
    items = rng.integers(-99, 99, shape).astype(np.dtype(dtype).newbyteorder("="))
    if items.dtype.kind in "fM":
        items[rng.random(shape) < 0.6] = "nan" if items.dtype.kind == "f" else "NaT"
    return items.astype(dtype)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "<M8[s]", ">i2", "?"])
@pytest.mark.parametrize("op", ["count", "fill"])
def test_along_every_axis(server, dtype, op):
    items = with_gaps(dtype, (3, 70, 5))
    for axis, reverse, order in [(0, False, "C"), (1, True, "F"), (2, False, "F"), (1, False, "C")]:
        expected = np.apply_along_axis(by_loop, axis, items, op, reverse)
        sent, options = np.asarray(items, order=order), {"op": op, "axis": axis, "reverse": reverse}
        np.testing.assert_array_equal(load(server.post("scan", sent, slice="::-2", **options)), expected[::-2])
        totals = load(server.post("scan", sent, output="totals", **options))
        np.testing.assert_array_equal(totals, expected.take(0 if reverse else -1, axis))


def test_nulls_and_ragged_rows(server):
    rows = "[[null,1,null,3],[],[null]]"
    assert server.post("scan", rows, op="fill").json() == [[None, 1, 1, 3], [], [None]]
    assert server.post("scan", rows, op="fill", reverse=True, exclusive=True).json() == [[1, 3, 3, None], [], [None]]
    assert server.post("scan", rows, op="count", slice=":1").json() == [[0, 1, 1, 2]]
    assert server.post("scan", '["a",null]', op="count", initial=5).json() == [6, 6]
    assert server.post("scan", "[]", op="fill").json() == []
    assert server.post("scan", None, op="count", generate="iota", dtype="int8", shape=2, format="json").json() == [1, 2]
    problem(server.post("scan", "[1,2]", op="fill", exclusive=True), 422, "invalid_option")


@pytest.mark.parametrize("op", ["count", "fill"])
def test_past_the_budget(start, backend, op):
    server, items = start(backend, device_memory_limit="4MiB"), with_gaps("<f4", 700_000)
    np.testing.assert_array_equal(load(server.post("scan", items, op=op, spill=True)), by_loop(items, op, False))


@pytest.mark.parametrize("reverse", [False, True])
def test_totals_skip_nulls_and_take_empty_rows(server, reverse):
    def totals(rows, **options):
        return server.post("scan", rows, JSON, output="totals", reverse=reverse, **options).json()

    assert totals("[[1,2,3],[],[4]]") == [6, 0, 4]
    assert totals("[[1,2,3],[],[4]]", op="prod", initial=2, slice="1:") == [2, 8]
    assert totals("[[],[]]", op="count") == [0, 0]
    assert totals("[]") == [0.0]
    assert totals("[[3],[]]", dtype="uint8", op="max", out_dtype="int16") == [3, -32768]
    assert totals("[[null,1,2,null],[],[null],[5]]") == [3, None, None, 5]
    assert totals('[[null,1,"NaN",null],[null,2,null,null]]') == ["NaN", 2.0]
    assert totals("[[null,1],[3,null],[null,null]]", axis=0, op="max") == [3, 1]
    assert totals("[[null,1,2,null],[]]", op="fill") == [1 if reverse else 2, None]
    assert totals("[[null,7,2,null],[]]", dtype="timedelta64[s]") == [9, None]
    problem(server.post("scan", "[[1],[]]", op="fill", output="totals"), 422, "invalid_option")
