"""Asynchronous jobs: a 202 is a promise."""

import os
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest

from tests.support import data
from tests.support.reference import assert_same_bits
from tests.support.server import ROOT, load, npy, problem, wait_for

ASYNC = {"prefer": "respond-async"}
X = data.make("i4", 50_000)


def submit(server, route, body, headers=None, **options):
    response = server.post(route, body, ASYNC | (headers or {}), **options)
    assert response.status_code == 202, response.text
    assert response.headers["location"] == f"/v1/jobs/{response.json()['id']}"
    return response.json()["id"]


def describe(server, id, wait=0):
    return server.http.get(f"/v1/jobs/{id}", params={"wait": wait}).json()


def result(server, id, **headers):
    describe(server, id, wait=60)
    return server.http.get(f"/v1/jobs/{id}/result", headers=headers)


def job_files(server):
    return sorted(path.suffix[1:] for path in (server.folder / "state").glob("*/job_*"))


def kill(server):
    server.process.kill()
    server.process.wait()


def test_the_result_is_what_the_request_would_have_answered(server):
    jobs = [
        ("sort", X, {"output": "indices"}),
        ("scan", X.tobytes(), {"dtype": "int32"}),
        ("sort", "k;v\n2;a\n1;b\n", {"by": "k"}),
        ("scan", None, {"generate": "iota", "dtype": "int8", "shape": 5}),
        ("scan", np.array([2**62, 2**62]), {}),
        ("sort", None, {"generate": "iota", "dtype": "int8", "shape": 2**47}),
        ("sort", "[1,", {}),
    ]
    for route, body, options in jobs:
        direct, id = server.post(route, body, **options), submit(server, route, body, **options)
        later, job = result(server, id), describe(server, id)
        assert (later.status_code, later.content) == (direct.status_code, direct.content)
        assert all(
            later.headers.get(name) == direct.headers.get(name)
            for name in ("content-type", "sortyard-dtype", "sortyard-device")
        )
        expected = ("succeeded", None, len(direct.content)) if direct.is_success else ("failed", direct.json(), None)
        assert (job["state"], job["error"], job["result_bytes"]) == expected
        assert job in server.http.get("/v1/jobs").json()
    server.wait_idle()


def test_ranges_chunked_bodies_and_deletion(start):
    server = start()
    id = submit(server, "sort", iter([X.tobytes()]), dtype="int32")
    assert result(server, id, range="bytes=-8").content == np.sort(X)[-2:].tobytes()
    assert describe(server, id)["progress"] == 1
    assert server.http.delete(f"/v1/jobs/{id}").status_code == 204
    problem(server.http.get(f"/v1/jobs/{id}/result"), 404, "not_found")
    wait_for(lambda: not job_files(server))


def test_expiry(start):
    server = start(job_ttl=0.3)
    id = submit(server, "sort", X)
    wait_for(lambda: not job_files(server))
    problem(server.http.get(f"/v1/jobs/{id}"), 404, "not_found")


def test_what_is_refused_at_once_leaves_nothing(start, tmp_path):
    server = start(data_root=tmp_path, disk_limit=X.nbytes + 1000)
    problem(server.post("sort", X, ASYNC, order="up"), 422, "invalid_option")
    problem(server.post("sort", None, ASYNC, path="missing.npy"), 404, "not_found")
    problem(server.post("sort", None, ASYNC, dataset="ds_missing"), 404, "not_found")
    assert problem(server.post("sort", np.tile(X, 2), ASYNC), 507, "out_of_memory")["resource"] == "disk"
    with server.open_request("/v1/sort", 10_000, "Prefer: respond-async", body=bytes(10)):
        wait_for(lambda: job_files(server))
    wait_for(lambda: not job_files(server))
    server.wait_idle()
    assert server.http.get("/v1/jobs").json() == []
    assert problem(result(server, submit(server, "sort", X)), 507, "out_of_memory")["resource"] == "disk"
    assert load(result(server, submit(server, "sort", X, limit=1))) == X.min() and job_files(server) == []


def test_acknowledged_jobs_survive_sigkill(start, tmp_path):
    server = start(folder=tmp_path, rigged=True)
    done = submit(server, "sort", X)
    result(server, done)
    server.arm("busy")
    ids = [submit(server, "sort", X, {"idempotency-key": "first"})]
    for durable in (True, False):
        dataset = server.http.post(
            "/v1/datasets", content=X.tobytes(), params={"dtype": "int32", "durable": durable}
        ).json()
        ids.append(submit(server, "sort", None, dataset=dataset["id"], format="npy"))
        server.http.delete(f"/v1/datasets/{dataset['id']}")
    wait_for(lambda: server.used()[0])
    assert [describe(server, id)["state"] for id in ids] == ["running", "running", "queued"]
    problem(server.http.get(f"/v1/jobs/{ids[0]}/result"), 409, "conflict")
    kill(server)
    server = start(folder=tmp_path, queue_size=1)
    for id in (done, *ids):
        assert_same_bits(load(result(server, id)), np.sort(X))
    assert submit(server, "sort", X, {"idempotency-key": "first"}) == ids[0]
    assert job_files(server) == ["result"] * 4


@pytest.mark.parametrize("target", ["body", "store", "in place"])
def test_a_kill_at_every_sync_loses_nothing_and_does_nothing_twice(start, tmp_path, target):
    options = {
        "body": {},
        "store": {"store": True},
        "in place": {"path": "x.npy", "out_path": "x.npy", "overwrite": True},
    }[target]
    x, server = X.astype("i8"), start(folder=tmp_path, rigged=True, data_root=tmp_path)
    for nth in range(1, 10):
        np.save(tmp_path / "x.npy", x)
        server.arm("fsync_kill", nth, last=1)
        try:
            result(
                server,
                submit(server, "scan", None if "path" in options else x, {"idempotency-key": str(nth)}, **options),
            )
            server.disarm("fsync_kill")
            break
        except httpx.TransportError:
            server.process.wait()
        server = start(folder=tmp_path, rigged=True, data_root=tmp_path)
        answer = result(
            server, submit(server, "scan", None if "path" in options else x, {"idempotency-key": str(nth)}, **options)
        )
        if target == "store":
            assert len(server.http.get("/v1/datasets").json()) == nth
            answer = server.http.get(answer.headers["location"] + "/data")
        assert answer.status_code == 200 and len(server.http.get("/v1/jobs").json()) == nth
        assert_same_bits(np.load(tmp_path / "x.npy") if target == "in place" else load(answer), np.cumsum(x))
    assert 2 < nth < 9


def test_a_job_that_kills_its_worker_or_its_server_is_failed(start, tmp_path):
    server = start(folder=tmp_path, rigged=True)
    server.arm("abort", 2)
    problem(result(server, submit(server, "sort", X)), 500, "worker_crashed")
    server.arm("busy")
    id = submit(server, "sort", X)
    wait_for(lambda: server.used()[0])
    kill(server)
    with closing(sqlite3.connect(tmp_path / "state" / "catalogue.sqlite")) as catalogue, catalogue:
        catalogue.execute("UPDATE jobs SET interruptions = interruptions + 3 WHERE id = ?", (id,))
    for ending in (signal.SIGTERM, signal.SIGKILL):  # only the second counts
        server = start(folder=tmp_path, rigged=True, drain_timeout=0)
        wait_for(lambda server=server: server.used()[0])
        os.kill(server.process.pid, ending)
        server.process.wait()
    assert "5 times" in problem(result(start(folder=tmp_path), id), 500, "worker_crashed")["detail"]


def test_an_idempotency_key_names_one_request(plain):
    key = {"idempotency-key": "once"}
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: submit(plain, "sort", X, key), range(4)))) == 1
    problem(plain.post("sort", X, key), 422, "invalid_option")
    assert plain.post("sort", X, {"prefer": "no-respond-async"}).status_code == 200
    submit(plain, "sort", "a,b\n1,2\n", by_keys := {"idempotency-key": "keys"}, by=["a", "b"])
    problem(plain.post("sort", "a,b\n1,2\n", ASYNC | by_keys, by=["b", "a"]), 409, "conflict")
    problem(plain.post("sort", X + 1, ASYNC | key), 409, "conflict")
    problem(plain.post("sort", X, ASYNC | key, order="desc"), 409, "conflict")
    problem(plain.post("sort", X, ASYNC | {"idempotency-key": "k" * 256}), 422, "invalid_option")
    plain.wait_idle()
    assert "input" not in job_files(plain)


def test_progress_cancellation_and_deadlines(start, backend):
    server = start(backend, device_memory_limit="4MiB")
    pid, count = server.worker_pid(), {"cpu": 2**29, "emulated": 2**26, "cuda": 2**36}[backend]
    long = {"generate": "ones", "dtype": "int8", "shape": count, "slice": "-1:"}
    running, waiting, queued = (submit(server, "scan", None, **long) for _ in range(3))
    late = submit(server, "sort", X, timeout=0.3)
    assert 0 < wait_for(lambda: describe(server, running, wait=0.1)["progress"]) < 1
    problem(result(server, late), 504, "timeout")
    problem(server.post("scan", None, timeout=0.1, **long), 504, "timeout")
    for id in (queued, waiting, running):
        assert server.http.delete(f"/v1/jobs/{id}").status_code == 204
        assert describe(server, id)["state"] == "cancelled"
        problem(result(server, id), 409, "conflict")
    server.wait_idle()
    server.check_works()
    assert server.worker_pid() == pid and job_files(server) == []


def test_a_job_waits_for_memory_that_others_hold(start):
    server = start(host_memory_limit="1MiB")
    hog = server.http.post("/v1/datasets", params={"durable": False, "size": 750_000}).json()["id"]
    patient, hurried = submit(server, "sort", X), submit(server, "sort", X, timeout=0.5)
    assert result(server, hurried).status_code in (504, 507)
    assert describe(server, patient)["state"] in ("queued", "running")
    server.http.delete(f"/v1/datasets/{hog}")
    assert_same_bits(load(result(server, patient)), np.sort(X))


def stored_interruptions(folder):
    with closing(sqlite3.connect(folder / "state" / "catalogue.sqlite")) as catalogue:
        return [count for (count,) in catalogue.execute("SELECT interruptions FROM jobs WHERE started_at")]


def test_a_crash_is_not_held_against_a_job_that_waits(start, tmp_path):
    server = start(folder=tmp_path, host_memory_limit="1MiB")
    server.http.post("/v1/datasets", params={"durable": False, "size": 750_000})
    id = submit(server, "sort", X)
    wait_for(lambda: stored_interruptions(tmp_path) == [0])
    kill(server)
    assert_same_bits(load(result(start(folder=tmp_path), id)), np.sort(X))


def test_a_job_that_waits_writes_nothing_until_it_runs(start, tmp_path):
    server = start(folder=tmp_path, rigged=True, host_memory_limit="1MiB")
    hog = server.http.post("/v1/datasets", params={"durable": False, "size": 750_000}).json()["id"]
    id = submit(server, "sort", X)
    wait_for(lambda: stored_interruptions(tmp_path) == [0])
    with closing(sqlite3.connect(tmp_path / "state" / "catalogue.sqlite")) as catalogue:
        before = catalogue.execute("PRAGMA data_version").fetchall()
        time.sleep(1)  # several tries
        assert catalogue.execute("PRAGMA data_version").fetchall() == before
    server.arm("busy")
    server.http.delete(f"/v1/datasets/{hog}").raise_for_status()
    wait_for(lambda: stored_interruptions(tmp_path) == [1])
    server.disarm("busy")
    assert_same_bits(load(result(server, id)), np.sort(X))


def test_a_long_poll_ends_with_its_job_or_its_time(start):
    server = start(rigged=True)
    server.arm("busy")
    id, started = submit(server, "sort", npy(X)), time.monotonic()
    assert describe(server, id, wait=0.3)["state"] != "succeeded" and time.monotonic() - started >= 0.3
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(describe, server, id, 100)
        server.disarm("busy")
        assert poll.result(30)["state"] == "succeeded"


def test_stored_format_2_opens(start, tmp_path):
    """The fixture was written when the format was new, and must never change."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "state-2", tmp_path / "state")
    server = start(folder=tmp_path, job_ttl=10**10)
    large, small, failed, cancelled, interrupted, from_dataset = (
        job["id"] for job in server.http.get("/v1/jobs").json()
    )
    assert result(server, large).content == np.arange(1, 4200, dtype="i8").tobytes()
    assert (
        result(server, small).json() == [1, 2, 3]
        and submit(server, "sort", "[3,1,2]", {"idempotency-key": "kept"}) == small
    )
    assert problem(result(server, failed), 422, "overflow")["index"] == 1
    assert describe(server, cancelled)["state"] == "cancelled"
    assert result(server, interrupted).text == "k,v\n1,b\n2,a\n"
    assert result(server, from_dataset).json() == [[3, 4], [2, 2]]
    [dataset] = server.http.get("/v1/datasets").json()
    assert server.http.get(f"/v1/datasets/{dataset['id']}/data").content == bytes([3, 1, 2, 0])


def test_an_orderly_stop_while_publishing_does_not_run_the_job_twice(start, tmp_path):
    server = start(folder=tmp_path, rigged=True, data_root=tmp_path, drain_timeout=0)
    np.save(tmp_path / "x.npy", np.ones(5, "i8"))
    server.arm("fsync_stop", 1, last=1)
    id = submit(server, "scan", None, path="x.npy", out_path="x.npy", overwrite=True)
    server.process.wait()
    assert result(start(folder=tmp_path, data_root=tmp_path), id).status_code == 200
    assert np.load(tmp_path / "x.npy").tolist() == [1, 2, 3, 4, 5]


def test_damaged_files_are_never_served(start, tmp_path):
    server = start(folder=tmp_path, rigged=True)
    result(server, done := submit(server, "sort", X))
    server.arm("busy")
    waiting = submit(server, "sort", X.tobytes(), dtype="int32")
    kill(server)
    for path in (tmp_path / "state" / "jobs").iterdir():
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    server = start(folder=tmp_path)
    assert all("damaged" in problem(result(server, id), 500, "internal")["detail"] for id in (done, waiting))


def test_a_locked_catalogue_only_delays(start, tmp_path):
    server = start(folder=tmp_path, rigged=True)
    server.arm("busy")
    id = submit(server, "sort", X)
    wait_for(lambda: server.used()[0])
    with closing(sqlite3.connect(tmp_path / "state" / "catalogue.sqlite")) as catalogue:
        catalogue.execute("BEGIN EXCLUSIVE")
        server.disarm("busy")
        assert_same_bits(load(result(server, id)), np.sort(X))
    wait_for(lambda: job_files(server) == ["result"])


def test_a_job_waits_for_room_for_its_result(start):
    server = start(tenant_disk_limit=100_000)
    hog = server.http.post("/v1/datasets", content=bytes(60_000)).json()["id"]
    id = submit(server, "sort", None, generate="ones", dtype="int8", shape=60_000)
    assert describe(server, id, wait=0.5)["state"] in ("queued", "running")
    server.http.delete(f"/v1/datasets/{hog}")
    assert load(result(server, id)).sum(dtype=int) == 60_000
