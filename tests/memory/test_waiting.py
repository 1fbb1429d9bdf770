"""Requests that wait for the memory of other requests, through a real server."""

import gzip
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import tables
from tests.support.server import load, npy, problem, wait_for

X = np.random.default_rng(0).permutation(750_000).astype("i4")  # a job takes 6 MB


def half_sent(server):
    """It holds its job's memory until it is closed."""
    body = npy(X)
    connection = server.open_request("/v1/sort", len(body), body=body[:1000])
    wait_for(lambda: server.used()[1])
    return connection


def waiting(server):
    return "sortyard_memory_waiting_requests 1.0" in server.http.get("/metrics").text


def test_a_request_waits_for_another_while_small_ones_go_on(start):
    server = start(host_memory_limit="8MiB")
    with ThreadPoolExecutor(1) as pool:
        with half_sent(server):
            patient = pool.submit(server.post, "sort", X)
            wait_for(lambda: waiting(server))
            server.check_works()
            assert not problem(server.post("sort", np.tile(X, 2)), 507, "out_of_memory")["retryable"]
            assert not patient.done()
        np.testing.assert_array_equal(load(patient.result()), np.sort(X))
    server.wait_idle()


@pytest.mark.parametrize("seconds", [0, 0.5])
def test_it_waits_only_so_long(start, seconds):
    server = start(host_memory_limit="8MiB", memory_wait=seconds)
    with half_sent(server):
        since = time.monotonic()
        assert problem(server.post("sort", X), 507, "out_of_memory")["retryable"]
        assert seconds <= time.monotonic() - since < 20


def test_nobody_waits_for_a_dataset(start):
    server = start(host_memory_limit="8MiB", memory_wait=1000)
    server.http.post("/v1/datasets", content=npy(X), params={"durable": False}).raise_for_status()
    assert problem(server.post("sort", X), 507, "out_of_memory")["retryable"]


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def csv_in_gzip(table):
    return gzip.compress(b"k,v\n" + b"".join(b"%d,%d\n" % row for row in zip(*table.to_pydict().values(), strict=True)))


@pytest.mark.parametrize(
    ("encode", "name"),
    [
        (tables.arrows, None),
        (parquet, None),
        (csv_in_gzip, None),
        (csv_in_gzip, "a/0.csv.gz"),
    ],
)
def test_a_crowd_of_tables_all_succeed(start, tmp_path, encode, name):
    """Their inputs alone would fill the budget, and most need far more than their size suggests."""
    (root := tmp_path / "root").joinpath("a").mkdir(parents=True)
    server, rows, callers = start(host_memory_limit="64MiB", data_root=root), 300_000, 32
    table = pa.table({"k": np.arange(rows)[::-1] % 1000, "v": np.arange(rows) // 1000})
    body, options, expected = encode(table), {"by": "k", "format": "arrows"}, table.sort_by("k")
    if name:
        (root / name).write_bytes(body)
        body, options["path"] = None, name.partition("/")[0]
    with ThreadPoolExecutor(callers) as pool:
        for answer in pool.map(lambda _: server.post("sort", body, **options), range(callers)):
            assert tables.read(answer).equals(expected)
    server.wait_idle()


def test_a_request_that_alone_is_over_its_quota_is_told_so(start):
    server = start(host_memory_limit="256MiB", tenant_memory_limit="5MB")
    for body, options in [(X, {}), (tables.arrows(pa.table({"k": X})), {"by": "k"})]:
        response = server.post("sort", body, **options)
        refusal = problem(response, 429, "quota_exceeded")
        assert "alone" in refusal["detail"] and "Wait" not in refusal["detail"]
        assert not refusal["retryable"] and "retry-after" not in response.headers
