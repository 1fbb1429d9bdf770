"""Each key sees only its own, keeps to its quotas, and cannot starve the others."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpu.cores import usable_cores
from service.workers.fairness import FairLine
from tests.support.server import problem, wait_for

KEYS = "one:first-secret,two:second-secret"
ONE, TWO = ({"authorization": f"Bearer {secret}-secret"} for secret in ("first", "second"))
ASYNC = {"prefer": "respond-async"}
MIB = 1 << 20


def with_keys(start, **settings):
    server = start(api_keys=KEYS, **settings)
    server.http.headers.update(ONE)
    return server


def test_jobs_and_idempotency_keys_are_private(start):
    server, key = with_keys(start), {"idempotency-key": "same"}
    ids = [server.post("sort", body, ASYNC | key | who).json()["id"] for body, who in [("[2,1]", ONE), ("[4,3]", TWO)]]
    assert [job["id"] for job in server.http.get("/v1/jobs", headers=TWO).json()] == ids[1:]
    for method, path in [("GET", ""), ("GET", "/result"), ("DELETE", "")]:
        problem(server.http.request(method, f"/v1/jobs/{ids[0]}{path}", headers=TWO), 404, "not_found")
    dataset = server.http.post("/v1/datasets", content="[1]").json()["id"]
    problem(server.post("sort", None, ASYNC | TWO, dataset=dataset), 404, "not_found")


def test_by_default_one_key_cannot_take_all_the_places_memory_or_disk(start):
    server = with_keys(start, rigged=True, queue_size=4, host_memory_limit="8MiB", disk_limit="8MiB")
    for durable in (False, True):
        opening = {"params": {"size": 5 * MIB, "durable": durable}}
        id = server.http.post("/v1/datasets", **opening).json()["id"]
        opening["params"]["size"] = 2 * MIB
        refused = server.http.post("/v1/datasets", **opening)
        assert ("DISK" if durable else "MEMORY") in problem(refused, 429, "quota_exceeded")["detail"]
        assert refused.headers["retry-after"]
        assert server.post("sort", np.zeros(50_000), ASYNC | TWO).status_code == 202
        server.http.delete(f"/v1/datasets/{id}")
        server.http.delete(server.http.post("/v1/datasets", **opening).headers["location"]).raise_for_status()
    server.wait_idle()
    server.arm("busy")
    assert [server.post("sort", "[1]", ASYNC).status_code for _ in range(3)] == [202, 202, 429]
    assert [server.post("sort", "[1]", ASYNC | TWO).status_code for _ in range(3)] == [202, 202, 503]


def test_quotas_can_be_set_and_are_counted_again_after_a_restart(start, tmp_path):
    settings = {"folder": tmp_path, "tenant_disk_limit": 100_000, "tenant_memory_limit": "1MiB"}
    server = start(**settings)
    id = server.post("sort", None, ASYNC, generate="ones", dtype="int8", shape=60_000).json()["id"]
    assert server.http.get(f"/v1/jobs/{id}?wait=30").json()["state"] == "succeeded"
    too_large = server.post("sort", None, ASYNC, generate="ones", dtype="int8", shape=2 * MIB).json()["id"]
    assert server.http.get(f"/v1/jobs/{too_large}?wait=30").json()["error"]["code"] == "quota_exceeded"
    server.close()
    server = start(**settings)
    problem(server.http.post("/v1/datasets", content=bytes(60_000)), 429, "quota_exceeded")
    server.http.delete(f"/v1/jobs/{id}")
    assert server.http.post("/v1/datasets", content=bytes(60_000)).status_code == 201


def test_the_order_in_which_waiting_jobs_run(start, tmp_path):
    """Each job's dataset is listed when it ends."""
    server = with_keys(start, rigged=True)
    server.arm("busy")
    jobs = [(ONE, "normal"), (ONE, "low"), (ONE, "normal"), (ONE, "high"), (TWO, "low")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        answers = []
        for who, priority in jobs:
            options = {
                "generate": "random",
                "dtype": "int32",
                "shape": 100_000,
                "output": "indices",
                "priority": priority,
            }
            answers.append(pool.submit(server.post, "sort", None, who, store=True, durable=False, **options))
            wait_for(
                lambda: (
                    server.used()[2] == len(answers) and server.used()[0] and server.used()[1] > 800_000 * len(answers)
                )
            )
            time.sleep(0.05)  # from its memory to its place in the line
        server.disarm("busy")
    ends = [answer.result().json()["created_at"] for answer in answers]
    assert sorted(range(len(jobs)), key=ends.__getitem__) == [0, 4, 3, 2, 1]


def test_a_low_priority_is_passed_only_for_so_long():
    line = FairLine()
    line.add("low", "one", "low", since=0)
    for since in (10, 59, 61):
        line.add(since, "one", "high", since=since)
    assert [line.pop() for _ in range(5)] == [10, 59, "low", 61, None]


def test_owners_share_the_time_and_earn_nothing_by_staying_away():
    line, served = FairLine(), []
    for _ in range(1000):
        line.add("long", "long", "high")
    for turn in range(140):
        if turn == 100:
            for _ in range(1000):
                line.add("short", "short", "low")
        served.append(owner := line.pop())
        line.charge(owner, 3 if owner == "long" else 1)
    assert 28 <= served[100:].count("short") <= 32


def test_the_key_for_metrics_is_no_tenant(start):
    server = start(api_keys="one:first-secret,metrics:second-secret", host_memory_limit="8MiB")
    assert server.http.get("/metrics", headers=TWO).status_code == 200
    problem(server.post("sort", "[1]", TWO), 403, "forbidden")
    assert server.http.post("/v1/datasets", params={"size": 7 * MIB, "durable": False}, headers=ONE).status_code == 201


def test_one_keys_tables_and_jobs_leave_a_turn_for_another(start):
    server = with_keys(start, rigged=True)
    server.arm("busy")
    with ThreadPoolExecutor(9) as pool:
        own = [pool.submit(server.post, "sort", "k\n2\n1\n", store=True, durable=False) for _ in range(8)]
        wait_for(lambda: server.used()[2] == 8 and server.used()[0])
        other = server.post("sort", "k\n2\n1\n", ASYNC | TWO, store=True, durable=False).json()["id"]
        wait_for(lambda: server.http.get(f"/v1/jobs/{other}", headers=TWO).json()["state"] == "running")
        # The server, the worker, the helpers of one key with its two for small tables, and one more.
        wait_for(lambda: len(server.family()) == min(4, usable_cores()) + 5)
        server.disarm("busy")
    assert all(answer.result().status_code == 201 for answer in own)
