"""Datasets that stay on the card."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest

from tests.support import tables
from tests.support.server import load, npy, problem, wait_for

MIB = 1 << 20
X = np.random.default_rng(0).permutation(40_000).astype("i4")


@pytest.fixture
def card(backend):
    if backend == "cpu":
        pytest.skip("the CPU reads datasets where they lie")
    return backend


def upload(server, body, **options):
    return server.http.post("/v1/datasets", content=body, params=options).json()["id"]


def cached(server):
    return server.status()["memory"]["device"]["cached_bytes"]


def copies_in(response):
    return "copy_in" in response.headers["server-timing"]


@pytest.mark.parametrize("durable", [True, False])
def test_a_dataset_travels_once(start, card, durable):
    server = start(card)
    id, haystack = (upload(server, npy(x), durable=durable) for x in (X, np.sort(X)))
    jobs = [
        ("sort", {"limit": 9}, np.arange(9)),
        ("sort", {"algorithm": "quick"}, np.sort(X)),
        ("scan", {}, X.cumsum()),
        ("quantile", {"q": 0.3}, np.quantile(X, [0.3])),
        ("rank", {"method": "min"}, X + 1),
        ("search", {"sorted": haystack}, X),
    ]
    for route, options, expected in jobs:
        server.post(route, None, dataset=id, **options)
        response = server.post(route, None, dataset=id, **options)
        np.testing.assert_array_equal(load(response), expected)
        assert not copies_in(response)
    assert cached(server) == 4 * MIB and server.used()[0] == 0
    server.http.delete(f"/v1/datasets/{id}")
    wait_for(lambda: cached(server) == 2 * MIB, 5)

    os.kill(server.worker_pid(), signal.SIGKILL)
    wait_for(lambda: server.status()["worker"]["restarts"])
    server.wait_ready()
    assert cached(server) == 0
    np.testing.assert_array_equal(load(server.post("scan", None, dataset=haystack)), np.sort(X).cumsum())


def test_a_tables_columns_stay_too(start, card):
    server, table = start(card), pa.table({"k": X, "v": X.astype(str)})
    id = upload(server, tables.arrows(table), durable=False)
    for by in "kvk":
        assert tables.read(server.post("sort", None, dataset=id, by=by)).equals(table.sort_by(by))
    assert cached(server)


def test_it_gives_way_to_any_job(start, card):
    server = start(card, device_memory_limit="10MiB")
    ids = [upload(server, npy(X + shift)) for shift in range(5)]
    for shift in [*range(5)] * 2:
        assert load(server.post("sort", None, dataset=ids[shift], limit=1)) == shift
        assert 0 < cached(server) <= 6 * MIB
    made = {"generate": "iota", "dtype": "int64", "limit": 1, "algorithm": "radix"}
    most = server.plan("sort", shape=10**8, **made)["max_items"]
    assert load(server.post("sort", None, shape=most, **made)) == 0 and cached(server) == 0
    problem(server.post("sort", None, shape=most + 1, **made), 507, "out_of_memory")
    assert load(server.post("sort", None, dataset=ids[4], limit=1)) == 4


def test_it_is_given_back_before_a_507_and_when_idle(start, card):
    server = start(card, rigged=True, env={"TEST_NO_BLOCK_CACHE": "1"})
    id = upload(server, npy(X))
    assert load(server.post("sort", None, dataset=id, limit=1)) == 0 and cached(server)
    server.arm("little_free", 1000, free=0)
    problem(server.post("sort", None, dataset=id), 507, "out_of_memory")
    assert cached(server) == 0
    server.disarm("little_free")
    assert load(server.post("sort", None, dataset=id, limit=1)) == 0 and cached(server)
    wait_for(lambda: cached(server) == 0)
