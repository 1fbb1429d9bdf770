"""Faults that users of other sorts and scans have reported, each with its right answer."""

import json

import numpy as np
import pyarrow as pa
import pytest
from numpy import inf, nan

from tests.support import reference, tables
from tests.support.reference import assert_same_bits, assert_same_values
from tests.support.server import npz, problem

ORDERS = {
    "NaN with its sign bit set": (np.array([4, -nan, -inf, nan, inf, -7], "f4"), "asc", [2, 5, 0, 4, 1, 3]),
    "signed zeros": (np.array([0.0, 5.0, -0.0, 0.0, -3.0, -0.0]), "asc", [4, 0, 2, 3, 5, 1]),
    "signed zeros, descending": (np.array([0.0, 5.0, -0.0, 0.0, -3.0, -0.0]), "desc", [1, 0, 2, 3, 5, 4]),
    "descending ties": (np.array([7, 9, 7, 2, 9, 7], "i4"), "desc", [1, 4, 0, 2, 5, 3]),
    "subnormals": (np.array([4e-42, 0, -2e-42, 1e-42], "f4"), "asc", [2, 1, 3, 0]),
    "half floats": (np.array([65504, -nan, 6e-8, -inf, 0.0, -0.0, nan, -1], "f2"), "asc", [3, 7, 4, 5, 2, 0, 1, 6]),
}


@pytest.mark.parametrize(("x", "order", "expected"), ORDERS.values(), ids=ORDERS)
def test_order_holds_at_every_size(server, x, order, expected):
    assert server.sort(x, order=order, output="indices").tolist() == expected
    for repeats in (1, 50, 6000):
        tiled = np.tile(x, repeats)
        assert_same_bits(server.sort(tiled, order=order), tiled[reference.argsort(tiled, order)])


def test_values_follow_signed_zeros(server):
    table = npz(k=np.array([0.0, 5.0, -0.0, 0.0, -3.0, -0.0]), v=np.arange(10, 16))
    assert server.sort(table, by="k")["v"].tolist() == [14, 10, 12, 13, 15, 11]


SCANS = {
    "subnormal sum": (np.array([4e-42, 0, -2e-42, 1e-42], "f4"), "sum", np.array([4e-42, 4e-42, 2e-42, 3e-42], "f4")),
    "subnormal max": (np.array([1e-42, -2e-42, 0, 4e-42], "f4"), "max", np.array([1e-42, 1e-42, 1e-42, 4e-42], "f4")),
    "booleans": (np.array([1, 1, 0, 0, 1], "?"), "sum", np.array([1, 2, 2, 2, 3])),
    "uint32": (np.array([4_000_000_000, 500_000_000, 7], "u4"), "sum", np.array([4e9, 4.5e9, 4.5e9 + 7], "u8")),
    "int8": (np.array([-100, -100, 27], "i1"), "sum", np.array([-100, -200, -173])),
    "max keeps NaN": (np.array([2, -6, nan, 11, -9], "f4"), "max", np.array([2, 2, nan, nan, nan], "f4")),
    "min keeps NaN": (np.array([2, -6, nan, 11, -9], "f4"), "min", np.array([2, -6, nan, nan, nan], "f4")),
}


@pytest.mark.parametrize(("x", "op", "expected"), SCANS.values(), ids=SCANS)
def test_scans(server, x, op, expected):
    assert_same_values(server.scan(x, op=op), expected)
    tiled = np.tile(x, 3000)
    assert_same_values(server.scan(tiled, op=op), reference.scan(tiled, op))


def test_an_int64_sum_wraps_only_when_asked(server):
    x = np.array([2**62, 2**62, -5])
    assert problem(server.post("scan", x), 422, "overflow")["index"] == 1
    assert server.scan(x, overflow="wrap").tolist() == [2**62, -(2**63), 2**63 - 5]


def test_float_sums_do_not_drift(server):
    assert server.scan(np.r_[2.0**24, np.ones(1000)].astype("f4"))[-1] == 16778216
    assert server.scan(np.ones(5000, "f2"))[-1] == 5000


def test_float_sums_repeat(server):
    x = 1 / (1 + np.arange(300_000) % 97)
    x[1::5] = 0
    answers = {server.scan(x).tobytes() for _ in range(3 if server.backend == "emulated" else 100)}
    assert len(answers) == 1
    assert np.frombuffer(answers.pop())[-1] == pytest.approx(12760.840606084319, rel=1e-12)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_axis_of_no_length(server, axis):
    x = np.zeros((3, 0), "f4")
    assert_same_bits(server.sort(x, axis=axis), x)
    assert_same_bits(server.scan(x, axis=axis), x)
    assert_same_bits(server.sort(x, axis=axis, output="indices"), x.astype("i8"))
    assert_same_bits(server.sort(x, axis="none"), x.ravel())
    assert server.post("sort", x, format="json").json() == [[], [], []]


def test_fortran_input(server):
    x = np.asfortranarray([[8, 1, 5], [2, 9, 5]], dtype="i4")
    assert server.sort(x, axis=1).tolist() == [[1, 5, 8], [2, 5, 9]]
    assert server.sort(x, axis=0, output="indices").tolist() == [[1, 0, 0], [0, 1, 1]]
    assert server.scan(x, axis="none").tolist() == [8, 9, 14, 16, 25, 30]


def test_empty_and_boolean_segments(server):
    offsets = np.array([0, 0, 2, 2, 2, 3, 6, 6])
    for x, expected in [
        ([6, 2, 9, 4, 4, 1], "[[],[2,6],[],[],[9],[1,4,4],[]]"),
        (np.array([1, 0, 1, 1, 0, 0], "?"), "[[],[false,true],[],[],[true],[false,false,true],[]]"),
    ]:
        assert server.post("sort", npz(x=x, o=offsets), offsets="o", format="json").text == expected


@pytest.mark.parametrize("size", [2000, 200_000])
def test_top_k_with_nan(server, size):
    x = np.zeros(size, "f4") + 250.5
    x[:2000] = np.arange(2000) % 500
    x[[3, 1500]] = [-nan, nan]
    assert server.sort(x, order="desc", limit=5, output="indices").tolist() == [3, 1500, 499, 999, 1499]
    assert server.sort(x, limit=3, output="indices").tolist() == [0, 500, 1000]


@pytest.mark.parametrize(
    ("order", "limit", "expected"), [("desc", 2, [1, 4]), ("desc", 4, [1, 4, 3, 0]), ("asc", 2, [3, 1])]
)
def test_top_k_with_nulls(server, order, limit, expected):
    assert server.post("sort", "[null,40,null,15,40]", order=order, limit=limit, output="indices").json() == expected


def test_nulls_stay_last_when_descending(server):
    assert server.post("sort", '{"s":[null,40,null,15,40]}', order="desc", output="indices").json() == {
        "index": [1, 4, 3, 0, 2]
    }


def test_text_is_in_utf8_byte_order(server):
    words = ["\u00e9", "z", "", None, "Z", "a\0", "a", "\U0001f600", "\uff5e"]
    words += ["samestart_0123456789_b", "samestart_0123456789_a"]
    assert server.post("sort", json.dumps(words), output="indices").json() == [2, 4, 6, 5, 10, 9, 1, 0, 8, 7, 3]


def test_big_integers_keep_their_digits(server):
    response = server.post("sort", "[18446744073709551615, 3, 18446744073709551614]")
    assert response.text == "[3,18446744073709551614,18446744073709551615]"


def test_infinity_has_a_spelling_in_json(server):
    assert server.post("scan", "[1e308, 1e308, -1.0]").json() == [1e308, "Infinity", "Infinity"]


def table_order(server, table, **options):
    return tables.read(server.post("sort", tables.arrows(table), output="indices", **options))["index"].to_pylist()


def test_top_k_of_a_table_with_nulls(server):
    table = pa.table({"s": [None, 40, None, 15, 40]})
    assert table_order(server, table, order="desc", limit=2) == [1, 4]
    assert table_order(server, table, order="desc", limit=4) == [1, 4, 3, 0]
    assert table_order(server, table, limit=2) == [3, 1]


def test_nulls_in_a_mixed_direction_table_sort(server):
    table = pa.table({"g": [5, None, 8, 5, None, 8], "v": [None, 2.0, 1.0, 3.0, 1.0, 1.0]})
    assert table_order(server, table, by=["g", "v"], order=["desc", "asc"]) == [2, 5, 3, 0, 4, 1]
    assert table_order(server, table, by="g", order="desc") == [2, 5, 0, 3, 1, 4]


def test_a_sliced_list_column(server):
    lists = pa.array([[9, 8], [], [5, 3, 4], None, [2, 1]]).slice(1, 3)
    got = tables.read(server.post("sort", tables.arrows(pa.table({"l": lists})), within="l"))
    assert got["l"].to_pylist() == [[], [3, 4, 5], None]


def test_string_order_in_a_table(server):
    words = [
        "é",
        "z",
        "",
        None,
        "Z",
        "a\0",
        "a",
        "\U0001f600",
        "\uff5e",
        "samestart_0123456789_b",
        "samestart_0123456789_a",
    ]
    assert table_order(server, pa.table({"s": words})) == [2, 4, 6, 5, 10, 9, 1, 0, 8, 7, 3]


def test_big_integers_and_leading_zeros_in_csv(server):
    text = "id,n\n18446744073709551615,a\n,b\n18446744073709551614,c\n3,d\n"
    assert server.post("sort", text, by="id", format="json").json()["id"] == [3, 2**64 - 2, 2**64 - 1, None]
    text = 'code,n\n"0420",2\n"0007",1\n'
    assert tables.read(server.post("sort", text, by="n", format="arrow"))["code"].to_pylist() == ["0007", "0420"]


def test_a_chunked_text_column_is_carried(server):
    table = pa.table({"k": [30, 10, 20], "s": pa.chunked_array([["c" * 4], ["a" * 4], ["b" * 4]])})
    assert tables.read(server.post("sort", tables.arrows(table), by="k"))["s"].to_pylist() == ["aaaa", "bbbb", "cccc"]
