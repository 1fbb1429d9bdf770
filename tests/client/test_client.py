import asyncio
import inspect
import pickle
import threading
import time
from contextlib import suppress
from math import inf

import numpy as np
import pytest

import sortyard
from sortyard import _procedures, _retry
from tests.support import data, reference
from tests.support.reference import assert_same_bits
from tests.support.relay import Relay
from tests.support.server import wait_for

LARGE = np.random.default_rng(0).integers(0, 2**40, 2_200_001)  # goes in parts


@pytest.fixture(autouse=True)
def parts_start_early(monkeypatch):
    monkeypatch.setattr(_procedures, "_PARTS_FROM", 16 << 20)


@pytest.fixture
def client(connect, plain):
    yield connect(plain.url)
    plain.wait_idle()


def test_the_public_names():
    errors = [
        "Error",
        "InvalidRequest",
        "NotFound",
        "OutOfMemory",
        "Overflow",
        "ServerError",
        "Unauthorized",
        "Unavailable",
    ]
    assert set(sortyard.__all__) == {"AsyncClient", "Client", "Dataset", "Job", "Plan", "__version__", *errors}
    assert all(hasattr(sortyard, name) for name in sortyard.__all__)

    def methods(kind):
        public = (name for name in vars(kind) if name[0] != "_" and "close" not in name)
        return {name: inspect.signature(getattr(kind, name)) for name in public}

    assert methods(sortyard.Client) == methods(sortyard.AsyncClient)


def test_a_large_array_on_every_back_end(server):
    with sortyard.Client(server.url) as client:
        if server.backend != "emulated":
            assert_same_bits(client.sort(LARGE), np.sort(LARGE))
            assert_same_bits(client.argsort(LARGE), np.argsort(LARGE, kind="stable"))
        assert_same_bits(client.scan(LARGE, op="max"), np.maximum.accumulate(LARGE))


@pytest.mark.parametrize("size", [0, 101, 100_001, LARGE.size])
def test_arrays_come_back_fresh(client, size):
    x = LARGE[:size]
    got = client.sort(x, order="desc")
    assert_same_bits(got, np.sort(x)[::-1])
    assert got.flags.writeable and got.flags.aligned and not np.shares_memory(got, x)
    assert client.datasets() == []


@pytest.mark.parametrize("dtype", [*data.DTYPES, ">i2"])
def test_both_for_every_type(client, dtype):
    x = data.make(dtype, 33)
    values, indices = client.sort(x, output="both")
    assert_same_bits(indices, reference.argsort(x))
    assert_same_bits(values.astype(dtype), x[indices])
    assert indices.flags.aligned


def test_topk_and_rows(client):
    values, indices = client.topk(np.array([[1, 9, 5], [7, 3, 7]], "i1"), 2)
    assert (values.tolist(), indices.tolist()) == ([[9, 5], [7, 7]], [[1, 2], [0, 2]])
    assert_same_bits(client.topk(LARGE, 3)[0], np.sort(LARGE)[:-4:-1])
    assert client.sort([[2, -3, 1], [], [5]], key="abs") == [[1, 2, -3], [], [5]]
    assert client.sort(np.array([0x21, 0x12], "u1"), bits=(0, 4)).tolist() == [0x21, 0x12]


def test_views(client):
    x = np.arange(24).reshape(2, 3, 4)
    for view in (x.T, x[:, ::-1, ::2], x[0, 0, ::-1]):
        assert_same_bits(client.scan(view, axis=None), np.cumsum(view))


def test_lists_and_tables(client):
    assert client.sort([3, None, np.int8(1)], nulls="first") == [None, 1, 3]
    assert client.sort([[inf, 1.0], [-inf]]) == [[1.0, inf], [-inf]]
    assert client.sort([["NaN"], ["a"]]) == [["NaN"], ["a"]]
    assert client.sort(["b", "a"], output="both") == (["a", "b"], [1, 0])
    assert client.sort({"k": [2, 1], "v": ["x", "y"]}, by="k") == {"k": [1, 2], "v": ["y", "x"]}
    table = client.sort({"file": np.array([2, 1]), "v": np.array([0.5, 1.5])}, by="file")
    assert_same_bits(table["v"], np.array([1.5, 0.5]))
    assert_same_bits(
        client.scan(np.ones(2, "f4"), initial=np.float32(0.1), out_dtype=float),
        np.float32(0.1).item() + np.array([1.0, 2.0]),
    )


@pytest.mark.parametrize("size", [10, LARGE.size])
def test_datasets(client, size):
    x = LARGE[:size]
    dataset = client.upload(x, ttl=60)
    assert (dataset.state, dataset.durable) == ("ready", True) and client.datasets() == [dataset]
    assert client.plan("sort", dataset) == client.plan("sort", x) == client.plan("sort", dtype=np.int64, shape=size)
    assert_same_bits(client.argsort(dataset), np.argsort(x, kind="stable"))
    stored = client.sort(x, store=True, durable=False)
    assert_same_bits(client.download(stored), np.sort(x))
    client.delete(dataset)
    client.delete(stored.id)
    with pytest.raises(sortyard.NotFound):
        client.sort(dataset)


def test_errors_are_typed(client, connect, start):
    with pytest.raises(sortyard.Overflow) as overflow:
        client.scan(np.full(LARGE.size, 2**62))
    assert (overflow.value.index, overflow.value.status, client.datasets()) == (1, 422, [])
    with pytest.raises(sortyard.InvalidRequest, match="colour"):
        client.sort([1], colour="red")
    for unsendable in (np.ma.array([1]), np.array([None]), "text", range(3)):
        with pytest.raises(TypeError):
            client.sort(unsendable)
    server = start(api_keys="me:secret")
    with pytest.raises(sortyard.Unauthorized):
        connect(server.url).sort(LARGE[:1_000_000])
    assert connect(server.url, "secret").sort([2, 1]) == [1, 2]
    server.close()
    with pytest.raises(sortyard.Unavailable):
        connect(server.url).status()


@pytest.mark.parametrize("size", [1_000_000, LARGE.size])
def test_a_hopeless_job_is_not_retried_nor_a_large_one_uploaded(connect, start, size):
    server = start(host_memory_limit="8MiB")
    with Relay(lambda _: (server.port, inf)) as relay, pytest.raises(sortyard.OutOfMemory) as refusal:
        connect(relay.url).sort(LARGE[:size])
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.resource, error.available_bytes, error.retryable, error.status) == ("host", 8 << 20, False, 507)
    assert error.max_items == server.plan("sort", dtype="int64", shape=1)["max_items"] < size < error.required_bytes
    assert relay.sent.count(b"POST /v1") == (size < LARGE.size)


def test_passing_refusals_are_retried(connect, start):
    server = start(rigged=True, armed=["slow_start"], wait=False)
    threading.Timer(0.05, server.disarm, ["slow_start"]).start()
    _retry._LONGEST_DELAY = 1
    client = connect(server.url)
    assert client.sort([2, 1]) == [1, 2]
    server.arm("little_free", 2, free=0)
    assert_same_bits(client.argsort(LARGE), np.argsort(LARGE, kind="stable"))
    assert not server.disarm("little_free") and client.datasets() == []


def test_broken_parts_are_sent_again(connect, plain):
    to_break = {b"PUT ": [1, 2], b"/data ": [1, 2]}

    def route(head):
        doomed = [marks.pop() for word, marks in to_break.items() if word in head and marks]
        return plain.port, 500_000 if doomed else inf

    with Relay(route) as relay:
        assert_same_bits(connect(relay.url).sort(LARGE), np.sort(LARGE))
    assert not any(to_break.values())
    plain.wait_idle()


def test_a_connection_is_used_again_unless_the_server_has_closed_it(connect, start):
    server, items, heads = start(), LARGE[:100_000], []
    with Relay(lambda head: (heads.append(head) or server.port, inf)) as relay:
        client = connect(relay.url)
        for _ in range(5):
            assert_same_bits(client.sort(items), np.sort(items))
        assert len(heads) == 1
        old, server = server, start()
        client.sort(items)
        old.close()
        assert client.sort(items, store=True).shape == items.shape  # which is never sent twice


def test_behind_a_balancer_one_request_carries_it_all(connect, plain, start):
    other = start()
    with Relay(lambda head: (other.port if head.startswith(b"PUT") else plain.port, inf)) as relay:
        assert_same_bits(connect(relay.url).sort(LARGE), np.sort(LARGE))
    plain.wait_idle()


@pytest.mark.parametrize("size", [1_000_000, LARGE.size])
def test_cancelling_cleans_up_and_the_loop_stays_free(start, size):
    server = start(rigged=True)
    server.arm("busy")

    async def scenario():
        async with sortyard.AsyncClient(server.url) as client:
            job = asyncio.create_task(client.sort(LARGE[:size]))
            await asyncio.to_thread(wait_for, lambda: server.used()[0])
            job.cancel()
            with pytest.raises(asyncio.CancelledError):
                await job

    asyncio.run(scenario())
    server.wait_idle()


def test_cancelling_at_any_moment_leaves_nothing(plain):
    async def scenario():
        async with sortyard.AsyncClient(plain.url) as client:
            for milliseconds in range(2, 120, 6):
                with suppress(TimeoutError):
                    await asyncio.wait_for(client.sort(LARGE), milliseconds / 1000)
                assert await client.datasets() == []

    asyncio.run(scenario())
    plain.wait_idle()


def test_a_time_out_is_not_retried(connect, start):
    server = start(rigged=True)
    server.arm("busy")
    started = time.monotonic()
    with pytest.raises(sortyard.Unavailable):
        connect(server.url, timeout=0.5).sort([1])
    assert time.monotonic() - started < 2.5
