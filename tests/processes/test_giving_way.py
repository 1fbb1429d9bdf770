"""Short jobs pass a long one, which still ends with the same answer."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from gpu.cores import usable_cores
from tests.support import tables
from tests.support.reference import assert_same_bits
from tests.support.server import load, problem, wait_for

ENDLESS = {"generate": "ones", "dtype": "int8", "shape": 2**46, "slice": "-1:"}
LARGE, ROWS = "k\n" + "\n".join(map(str, range(400_000))), pa.table({"k": [2, 1]})
ASYNC = {"prefer": "respond-async"}


def begin_endless(server):
    id = server.post("scan", None, ASYNC, **ENDLESS).json()["id"]
    wait_for(lambda: server.used()[0])
    return id


@pytest.mark.parametrize("limit", ["8MiB", "2GiB"], ids=["in its block", "beside it"])
def test_short_jobs_are_answered_during_an_endless_scan(start, backend, limit):
    if (backend, limit) == ("emulated", "2GiB"):
        pytest.skip("one such piece takes the emulator minutes")
    server = start(backend, device_memory_limit="24MiB" if (backend, limit) == ("cuda", "8MiB") else limit)
    dataset = server.http.post("/v1/datasets", content="[5,6,7]").json()["id"]
    id = begin_endless(server)
    server.check_works()
    assert server.post("sort", "k,v\n2,a\n1,b\n", by="k").text == "k,v\n1,b\n2,a\n"
    assert server.http.get(f"/v1/datasets/{dataset}/rows", params={"slice": "1:"}).json() == [6, 7]
    problem(server.post("scan", f"[{2**62},{2**62}]"), 422, "overflow")
    assert server.http.get(f"/v1/jobs/{id}").json()["state"] == "running"
    server.http.delete(f"/v1/jobs/{id}").raise_for_status()
    server.wait_idle()
    assert server.status()["worker"]["restarts"] == 0


@pytest.mark.parametrize("route", ["scan", "sort"])
def test_the_long_job_ends_under_a_flood_and_keeps_its_bits(start, backend, route):
    count = {"cpu": 6_000_000, "emulated": 1_500_000, "cuda": 200_000_000}[backend]
    server = start(backend, device_memory_limit="64MiB" if backend == "cuda" else "12MiB")
    job = {"generate": "random", "dtype": "float64", "shape": count, "slice": "::997", "spill": True}
    alone, passed = load(server.post(route, None, **job)), 0
    with ThreadPoolExecutor(4) as pool:
        long = pool.submit(server.post, route, None, **job)
        while not long.done():
            passed += len(list(pool.map(lambda _: server.check_works(), range(6))))
    assert passed
    assert_same_bits(load(long.result()), alone)


def test_a_long_job_outlives_two_deaths_only_if_another_was_passing_it(start):
    server = start(rigged=True, device_memory_limit="8MiB")
    id = begin_endless(server)

    def state(wait):
        return server.http.get(f"/v1/jobs/{id}", params={"wait": wait}).json()["state"]

    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: server.status()["worker"]["pid"] not in (pid, None))

    kill(server.worker_pid())
    server.check_works()  # it still gives way
    os.kill(pid := server.worker_pid(), signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        short = pool.submit(server.post, "sort", "[2,1]")
        wait_for(lambda: server.used()[2] == 2)
        assert state(0.5) == "running"  # by now the short one has been sent
        kill(pid)
        assert short.result(30).json() == [1, 2]
    wait_for(lambda: server.used()[0])
    assert state(0.5) == "running"
    kill(server.worker_pid())
    assert state(30) == "failed"


def test_a_small_table_does_not_wait_for_the_helpers_of_large_ones(start):
    """A conversion needs no worker, and those of the large tables wait for a worker that stands still."""
    server, helpers = start(), min(4, usable_cores())
    large, small = (
        server.http.post("/v1/datasets", content=body).json()["id"] for body in (LARGE, tables.arrows(ROWS))
    )
    os.kill(pid := server.worker_pid(), signal.SIGSTOP)
    with ThreadPoolExecutor(helpers + 1) as pool:
        sorts = [pool.submit(server.post, "sort", None, dataset=large) for _ in range(helpers + 1)]
        try:
            wait_for(lambda: server.used()[2] == helpers + 1 and len(server.family()) == 2 + helpers)
            assert server.http.get(f"/v1/datasets/{small}/rows", params={"format": "csv"}).text == "k\n2\n1\n"
            assert not any(sort.done() for sort in sorts)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert all(sort.result().status_code == 200 for sort in sorts)
