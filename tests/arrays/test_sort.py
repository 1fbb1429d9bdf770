"""Conformance of sorts, on every back end."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import data, reference
from tests.support.reference import assert_same_bits
from tests.support.server import npz, problem

orders = st.sampled_from(["asc", "desc"])
null_places = st.sampled_from(["last", "first"])


@given(data.arrays(), orders, null_places, st.sampled_from(["values", "indices", "both"]))
def test_arrays(server, x, order, nulls, output):
    expected = reference.argsort(x, order, nulls)
    got = server.sort(x, order=order, nulls=nulls, output=output)
    got = got if output == "both" else {output: got}
    if output != "indices":
        assert_same_bits(got["values"], x[expected])
    if output != "values":
        assert_same_bits(got["indices"], expected)


@pytest.mark.parametrize("dtype", data.DTYPES)
@pytest.mark.parametrize("order", ["asc", "desc"])
def test_every_type_across_many_tiles(server, dtype, order):
    x = data.make(dtype, 3_000_017 if server.backend == "cuda" else 35_003, "special")
    expected = reference.argsort(x, order)
    assert_same_bits(server.sort(x, order=order), x[expected])
    assert_same_bits(server.sort(x, order=order, output="indices"), expected)


@given(data.arrays(), st.sampled_from(data.DTYPES), orders)
def test_raw_pairs(server, keys, value_dtype, order):
    values = data.make(value_dtype, keys.size, seed=1)
    expected = reference.argsort(keys, order)
    body = keys.tobytes() + values.tobytes()
    response = server.post("sort", body, dtype=keys.dtype.name, value_dtype=values.dtype.name, order=order)
    assert response.content == keys[expected].tobytes() + values[expected].tobytes()
    assert response.headers["sortyard-dtype"] == keys.dtype.name
    assert response.headers["sortyard-shape"] == str(keys.size)


@given(data.arrays(), st.lists(st.sampled_from([*data.DTYPES, ">i4", ">f8"]), max_size=3), orders, st.booleans())
def test_npz_tables(server, keys, others, order, compressed):
    table = {f"c{n}": data.make(dtype, keys.size, seed=n) for n, dtype in enumerate(others)} | {"k": keys}
    expected = reference.argsort(keys, order)
    got = server.sort(npz(compressed, **table), by="k", order=order)
    assert list(got) == list(table)
    for name, column in table.items():
        assert_same_bits(got[name], column[expected])


@given(
    st.sampled_from(data.DTYPES),
    st.lists(st.integers(0, 12), max_size=4),
    st.sampled_from("<>"),
    st.sampled_from("CF"),
    st.sampled_from(["values", "indices"]),
)
def test_flattening_in_any_layout(server, dtype, shape, byte_order, layout, output):
    flat = data.make(dtype, int(np.prod(shape)), "special")
    flat = flat.byteswap().view(flat.dtype.newbyteorder()) if byte_order == ">" else flat
    expected = reference.argsort(flat)
    got = server.sort(flat.reshape(shape).copy(layout), axis="none", output=output)
    assert_same_bits(got, flat[expected] if output == "values" else expected)


@given(
    st.one_of(
        *(
            st.lists(st.none() | kind, max_size=40)
            for kind in (st.integers(-5, 5), st.integers(0, 2**64 - 1), st.booleans(), st.text(max_size=3))
        )
    ),
    orders,
    null_places,
)
def test_json_lists_with_text_and_nulls(server, items, order, nulls):
    def key(index):
        return items[index].encode() if isinstance(items[index], str) else items[index]

    ranked = sorted((i for i, item in enumerate(items) if item is not None), key=key, reverse=order == "desc")
    missing = [i for i, item in enumerate(items) if item is None]
    expected = ranked + missing if nulls == "last" else missing + ranked
    got = server.post("sort", json.dumps(items), order=order, nulls=nulls, output="both").json()
    assert got == {"values": [items[i] for i in expected], "indices": expected}


def test_a_large_json_table_with_nulls_and_text(server):
    random = np.random.default_rng(0)
    keys = [None if k % 7 == 0 else k for k in random.integers(-500, 500, 20_000).tolist()]
    table = {"name": [f"é{i}" if i % 5 else None for i in range(len(keys))], "k": keys}
    expected = sorted(range(len(keys)), key=lambda i: (keys[i] is None, keys[i] or 0))
    got = server.post("sort", json.dumps(table), by="k").json()
    assert got == {name: [column[i] for i in expected] for name, column in table.items()}
    assert server.post("sort", json.dumps(table), by="k", output="indices").json() == {"index": expected}


def test_any_nonzero_byte_is_true(server):
    response = server.post("sort", bytes([7, 0, 1, 0, 2]), dtype="bool", output="indices")
    assert np.frombuffer(response.content, "<i8").tolist() == [1, 3, 0, 2, 4]


def test_answers_say_how_they_were_made(server):
    headers = server.post("sort", "[2,1]").headers
    assert (headers["sortyard-device"], headers["sortyard-algorithm"]) == (server.kind, "radix")
    assert "compute;dur=" in headers["server-timing"]
    assert headers["x-request-id"]


@pytest.mark.parametrize("key", ["lower", "natural"])
def test_a_list_of_text_folds_as_a_column_does(server, key):
    rng = np.random.default_rng(0)
    letters = [*"aAbB0019 .\u0130i\u03a3\u03c3\u03c2\u00c9\u00e9"]
    words = [None, *("".join(rng.choice(letters, rng.integers(5))) for _ in range(600))]
    table = json.dumps([{"w": word} for word in words])
    for operation, name in (("sort", "w"), ("unique", "w"), ("rank", "rank")):
        expected = [row[name] for row in server.post(operation, table, by="w", key=key, types="w:string").json()]
        assert server.post(operation, json.dumps(words), key=key).json() == expected
    assert server.post("sort", '["f10","F2","f2"]', key="natural", order="desc").json() == ["f10", "F2", "f2"]
    problem(server.post("sort", "[1]", key=key), 422, "invalid_option")


@pytest.mark.parametrize("axis", [0, 1, "none"])
def test_a_check_of_an_array_in_fortran_order(server, axis):
    items = np.arange(12).reshape(3, 4)
    assert server.post("sort", np.asfortranarray(items), output="check", axis=axis).json()["sorted"]
    items[2, 1] = 0
    assert server.post("sort", np.asfortranarray(items), output="check", axis=axis).json()["index"] == 9
