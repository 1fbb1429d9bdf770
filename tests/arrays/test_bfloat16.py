"""bfloat16 in every operation, beside NumPy on the same values as float32."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from scipy.stats import rankdata

from tests.support.server import load, problem

BF16 = ml_dtypes.bfloat16
EVERY_VALUE = np.random.default_rng(0).permutation(np.arange(3 << 16).astype("u2")).view(BF16)
FLOATS = EVERY_VALUE.astype("f4")


def post(server, operation, items, **options):
    shape = ",".join(map(str, items.shape))
    response = server.post(operation, items.tobytes(), dtype="bfloat16", shape=shape, **options)
    assert response.status_code == 200, response.text
    return response


def answer(server, operation, items, **options):
    response = post(server, operation, items, **options)
    shape = tuple(map(int, response.headers["sortyard-shape"].split(",")))
    return np.frombuffer(response.content, response.headers["sortyard-dtype"]).reshape(shape)


def nearest(value):
    """Exactly, with ties to even. ml_dtypes goes through float32, which rounds twice."""
    first = int(np.float32(value).view("u4")) >> 16
    around = np.array([first, first + 1], "u2")
    return min(
        around.view(BF16), key=lambda one: (abs(Fraction(float(one)) - Fraction(float(value))), one.view("u2") % 2)
    )


@pytest.mark.parametrize("options", [{}, {"limit": 70}, {"algorithm": "quick", "stable": False}])
def test_sort(server, options):
    found = answer(server, "sort", EVERY_VALUE, **options)
    assert found.dtype == BF16
    np.testing.assert_array_equal(found.astype("f4"), np.sort(FLOATS)[: options.get("limit")])


def test_order_and_equality(server):
    by_size = answer(server, "sort", EVERY_VALUE, output="indices", key="abs")
    np.testing.assert_array_equal(by_size, np.argsort(abs(FLOATS), kind="stable"))
    np.testing.assert_array_equal(answer(server, "unique", EVERY_VALUE).astype("f4"), np.unique(FLOATS))
    numbers = EVERY_VALUE[~np.isnan(FLOATS)]
    np.testing.assert_array_equal(answer(server, "rank", numbers), rankdata(numbers.astype("f4")))
    ordered = EVERY_VALUE[np.argsort(FLOATS)]
    assert post(server, "sort", ordered, output="check").json()["sorted"]
    stored = server.post("sort", EVERY_VALUE.tobytes(), dtype="bfloat16", store=True)
    expected = np.sort(FLOATS).searchsorted(FLOATS)
    np.testing.assert_array_equal(answer(server, "search", EVERY_VALUE, sorted=stored.json()["id"]), expected)
    np.testing.assert_array_equal(load(server.post("search", FLOATS, sorted=stored.json()["id"])), expected)


@pytest.mark.parametrize("shape", [(40_000,), (7, 90)])
@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_quantiles(server, shape, method):
    items, q = (np.random.default_rng(1).normal(size=shape) * 1e30).astype(BF16), [0, 0.337, 0.9]
    expected = np.quantile(items.astype("f4"), np.array(q), -1, method=method)
    np.testing.assert_array_equal(answer(server, "quantile", items, q=q, method=method).astype("f8"), expected)
    items.flat[0] = np.nan
    assert np.isnan(answer(server, "quantile", items, q=q, method=method).astype("f8").flat[0])


def test_scans_round_once(server):
    items = np.array([1, 2**-8, 2**-40, -(2**-39), 2**-7, 3e5, -7], BF16)
    totals = items.astype("f8").cumsum()
    assert answer(server, "scan", items).tolist() == list(map(nearest, totals))
    np.testing.assert_array_equal(answer(server, "scan", items, out_dtype="float64"), totals)
    assert answer(server, "scan", items, op="min", exclusive=True)[:2].tolist() == [np.inf, 1]
    assert answer(server, "scan", np.array([3e38, 3e38], BF16), output="totals").tolist() == [np.inf]
    gaps = np.array([np.nan, 3e38, np.nan], BF16)
    np.testing.assert_array_equal(answer(server, "scan", gaps, op="fill").astype("f4"), gaps[[0, 1, 1]].astype("f4"))


def test_json_and_generated_items(server):
    typed = server.post("sort", "[257, 259, null, -0.1]", {"content-type": "application/json"}, dtype="bfloat16")
    assert typed.json() == [-0.10009765625, 256, 260, None]
    made = {"dtype": "bfloat16", "shape": 5000, "format": "json"}
    assert server.post("sort", None, generate="iota", **made).json() == list(map(nearest, range(5000)))
    assert server.post("unique", None, generate="random", **made).json() == (np.arange(256) / 256).tolist()


def test_formats_that_lack_it_say_so(server):
    for format in ("npy", "npz", "csv", "parquet"):
        refusal = server.post("sort", bytes(4), dtype="bfloat16", format=format)
        assert "bfloat16" in problem(refusal, 422, "invalid_option")["detail"]
    problem(server.post("scan", '[{"a":1.5}]', column="a", out_dtype="bfloat16"), 422, "invalid_option")


def test_past_the_budget(start, backend):
    server, items = start(backend, device_memory_limit="16MiB"), np.tile(EVERY_VALUE, 8)
    found = answer(server, "sort", items, spill=True, output="indices")
    np.testing.assert_array_equal(found, np.argsort(items.astype("f4"), kind="stable"))
