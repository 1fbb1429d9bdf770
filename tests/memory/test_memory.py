"""Running out of memory is a 507, and never a crash or a wrong answer."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.processes import descriptors
from tests.support.reference import assert_same_bits
from tests.support.server import load, npy, npz, problem, read_response, wait_for

MIB = 1 << 20


def shuffled(count, dtype="i8"):
    return (np.arange(count, dtype="i8") * 7919 % count).astype(dtype)


def resident(server):
    """Private memory, plus the arena once."""
    family = server.family()
    arena = next(path for path, target in descriptors(family[0]).items() if "arena" in target)
    return arena.stat().st_blocks * 512 + sum((info := p.memory_info()).rss - info.shared for p in family)


@pytest.mark.parametrize(("route", "options"), [("sort", {"output": "indices"}), ("scan", {})])
def test_max_items_fits_and_one_more_does_not(start, backend, route, options):
    if (backend, route) == ("cpu", "scan"):
        server = start(backend, host_memory_limit="16MiB")  # NumPy scans in constant space
    else:
        server = start(backend, device_memory_limit={"cuda": "256MiB", "emulated": "4MiB", "cpu": "16MiB"}[backend])
    pid = server.worker_pid()
    refusal = problem(server.post(route, np.zeros(25_000_000, "i4"), **options), 507, "out_of_memory")
    assert refusal["resource"] == ("host" if (backend, route) == ("cpu", "scan") else "device")
    assert refusal["required_bytes"] > refusal["available_bytes"] and refusal["retryable"] is False
    most = refusal["max_items"]
    plan = server.plan(route, dtype="int32", shape=most, **options)
    assert (plan["fits"], plan["max_items"]) == (True, most)
    assert not server.plan(route, dtype="int32", shape=most + 1, **options)["fits"]

    x = np.arange(most, dtype="i4")[::-1]
    expected = np.cumsum(x, dtype="i8") if route == "scan" else x.astype("i8")
    assert_same_bits(load(server.post(route, x, **options)), expected)
    assert problem(server.post(route, np.zeros(most + 1, "i4"), **options), 507, "out_of_memory")["max_items"] == most
    memory = server.status()["memory"]
    assert (memory["device"]["peak_bytes"], memory["host"]["peak_bytes"]) == (plan["device_bytes"], plan["host_bytes"])
    assert server.worker_pid() == pid


@pytest.mark.parametrize("query", ["dtype=int32", "dtype=int32&shape=25000000000", ""])
def test_a_hopeless_job_is_refused_before_its_upload(plain, query):
    with plain.open_request(f"/v1/sort?{query}", 10**11, "Expect: 100-continue") as connection:
        refusal = problem(read_response(connection), 507, "out_of_memory")
    assert (refusal["max_items"] is None) == (query == "")


def test_a_hopeless_npy_is_refused_at_its_header(plain):
    header = npy(np.zeros(0, "i4")).replace(b"(0,), }          ", b"(25000000000,), }")
    with plain.open_request("/v1/sort", len(header) + 10**11, body=header + bytes(1000)) as connection:
        assert problem(read_response(connection), 507, "out_of_memory")["max_items"]


def test_a_job_that_fits_is_told_to_continue(plain):
    with plain.open_request("/v1/sort?dtype=uint8", 3, "Expect: 100-continue") as connection:
        assert read_response(connection).status_code == 100
        connection.sendall(b"cab")
        assert read_response(connection).content == b"abc"


def test_failing_each_allocation_in_turn(start, backend):
    server = start(backend, rigged=True, env={"TEST_NO_BLOCK_CACHE": "1"})
    pid, x = server.worker_pid(), shuffled(3_000_017 if backend == "cuda" else 33_013)
    jobs = [("sort", {"output": "indices"}, np.argsort(x)), ("scan", {}, np.cumsum(x))]
    haystack = server.post("sort", x, store=True, durable=False).json()["id"]
    idle = server.used()
    jobs += [
        ("rank", {"method": "min"}, np.argsort(np.argsort(x)) + 1),
        ("unique", {}, np.sort(x)),
        ("quantile", {"q": 0.3}, np.quantile(x, [0.3])),
        ("search", {"sorted": haystack}, np.argsort(np.argsort(x))),
        ("scan", {"op": "fill", "output": "totals"}, x[-1:]),
    ]
    for route, options, expected in jobs:
        statuses = set()
        for nth in range(40):
            for failures in (1, 1000):
                server.arm("allocation", nth + failures, last=failures)
                response = server.post(route, x, **options)
                never_reached = server.disarm("allocation") and failures == 1
                statuses.add((failures, response.status_code))
                if response.status_code == 200:
                    assert_same_bits(load(response), expected)
                else:
                    assert problem(response, 507, "out_of_memory")["retryable"]
                assert server.used() == idle
                if never_reached:
                    break
            if never_reached:
                break
        assert never_reached and (1000, 507) in statuses and (1, 507) not in statuses
    assert server.worker_pid() == pid


@pytest.mark.parametrize("nth", [1, 2])
def test_failing_each_host_allocation_in_turn(start, backend, nth):
    server, x = start(backend, rigged=True), shuffled(10_007)
    server.arm("no_pages", nth, last=1)
    assert problem(server.post("sort", x), 507, "out_of_memory")["resource"] == "host"
    assert server.used() == (0, 0, 0)
    assert_same_bits(server.sort(x), np.sort(x))


@pytest.mark.parametrize("free", [0, 15 * MIB, 21 * MIB])
def test_memory_that_others_hold_is_retryable(start, backend, free):
    server, x = start(backend, rigged=True), shuffled(1_000_003, "i4")
    server.arm("little_free", 1000, free=free)
    response = server.post("scan", x, format="raw") if backend != "cpu" else server.post("sort", x, output="indices")
    refusal = problem(response, 507, "out_of_memory")
    assert refusal["retryable"] and response.headers["retry-after"]
    assert refusal["available_bytes"] == max(0, free - 16 * MIB)
    assert (refusal["max_items"] > 0) == (free > 16 * MIB)
    server.disarm("little_free")
    assert_same_bits(server.scan(x), np.cumsum(x))


def test_an_integrated_gpu_shares_the_hosts_memory(start, backend):
    if backend == "cpu":
        pytest.skip("a rule for GPUs")
    server = start(backend, rigged=True, env={"TEST_INTEGRATED": "1"}, device_memory_limit="32MiB")
    plan = server.plan("scan", dtype="int64", shape=1_200_000)
    assert not plan["fits"] and plan["device_bytes"] > 2 * plan["host_bytes"]
    problem(server.post("scan", shuffled(1_200_000)), 507, "out_of_memory")
    x = shuffled(plan["max_items"])
    server.arm("little_host_free", 1000, free=20 * MIB)
    assert problem(server.post("scan", x), 507, "out_of_memory")["available_bytes"] == 4 * MIB
    server.disarm("little_host_free")
    assert_same_bits(server.scan(x), np.cumsum(x))


def test_uploads_of_four_times_the_host_budget(start, backend):
    budget = 64 * MIB
    server = start(backend, host_memory_limit=budget, queue_size=12)
    server.check_works()
    idle, peak, done = resident(server), [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], resident(server))

    def upload(number):
        x = np.full(MIB + 4099 * number, number, "i8")
        body = iter([x.tobytes()]) if number % 4 == 0 else x.tobytes()
        response = server.post("scan", body, dtype="int64", op="max")
        if response.status_code == 200:
            assert response.content == x.tobytes()
        elif response.status_code == 503:
            problem(response, 503, "queue_full")
        else:
            refusal = problem(response, 507, "out_of_memory")
            assert (refusal["resource"], refusal["retryable"]) == ("host", True)
        return response.status_code

    with ThreadPoolExecutor(33) as pool:
        watcher = pool.submit(watch)
        try:
            statuses = set(pool.map(upload, range(32)))
        finally:
            done.set()
        watcher.result()
    assert 200 in statuses and len(statuses) > 1
    assert server.status()["memory"]["host"]["peak_bytes"] <= budget
    assert peak[0] - idle < budget + (64 if backend == "emulated" else 24) * MIB
    server.wait_idle()


def test_pinned_pages_can_be_returned_and_taken_again(start, backend):
    """Decoding needs the room, so the arena gives up pages that the worker has pinned."""
    server = start(backend, host_memory_limit="24MiB")
    for seed in range(3):
        x = np.random.default_rng(seed).integers(0, 100, 1_400_000)
        assert_same_bits(server.scan(x), np.cumsum(x))
        assert server.post("scan", json.dumps([1] * 20_000), op="max", format="npy").status_code == 200
    assert server.status()["worker"]["restarts"] == 0


def test_input_that_would_balloon_is_refused_unread(start):
    server = start(host_memory_limit="64MiB")
    for body in (npz(True, k=np.zeros(100 * MIB, "u1")), "[" + "[]," * 2_000_000 + "[]]"):
        refusal = problem(server.post("sort", body), 507, "out_of_memory")
        assert (refusal["resource"], refusal["retryable"]) == ("host", False)
    assert server.status()["memory"]["host"]["peak_bytes"] < 16 * MIB
    server.wait_idle()


def test_a_long_run_levels_off(start, backend):
    server = start(backend)
    rounds = {"cuda": 10_000, "cpu": 1000, "emulated": 40}[backend]

    def job(number):
        count = 1 + number * 7919 % 50_000
        assert_same_bits(server.sort(np.arange(count, 0, -1)), np.arange(1, count + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job, range(rounds // 5)))
        before = resident(server), sum(process.num_fds() for process in server.family())
        list(pool.map(job, range(rounds)))
    server.wait_idle()
    assert resident(server) - before[0] < 24 * MIB
    wait_for(lambda: sum(process.num_fds() for process in server.family()) <= before[1] + 8)


def test_a_refusal_after_continue_still_arrives(start):
    server, body = start(host_memory_limit="64MiB"), npy(np.zeros(10_000_000, "i4"))
    with server.open_request("/v1/sort", len(body), "Expect: 100-continue") as connection:
        assert read_response(connection).status_code == 100
        connection.sendall(body)
        assert problem(read_response(connection), 507, "out_of_memory")["max_items"]


def test_nulls_are_not_charged_as_text(plain):
    items = ["a" * 100_000] + [None] * 200_000
    assert plain.post("sort", json.dumps(items)).json() == items
