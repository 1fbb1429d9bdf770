"""Arrays that go through the Unix socket's shared memory, and callers that misbehave with it."""

import fcntl
import gc
import json
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

import sortyard
from sortyard import _bulk
from tests.support.server import environment, problem, wait_for

HEADER = 1 << 16
SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
X = np.random.default_rng(0).permutation(140_000)  # just over what is worth sharing


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path is short
        yield Path(folder, "api.sock")


@pytest.fixture
def streamed(monkeypatch):
    """The sizes of the bodies that went through a bare socket, either way."""
    sizes = []
    monkeypatch.setattr(_bulk.Transfer, "_report", lambda _, stage, size, total: sizes.append(size))
    return sizes


def test_every_operation(start, backend, path, connect, streamed):
    server = start(backend, socket=path)
    client = connect(f"unix://{path}")
    first = client.sort(X)
    np.testing.assert_array_equal(client.sort(X.reshape(7, -1), order="desc"), -np.sort(-X.reshape(7, -1)))
    np.testing.assert_array_equal(client.scan(X.astype("M8[s]"), op="max"), np.maximum.accumulate(X).astype("M8[s]"))
    np.testing.assert_array_equal(client.rank(X), X + 1.0)
    np.testing.assert_array_equal(client.sort(X, output="both"), (np.sort(X), np.argsort(X)))
    np.testing.assert_array_equal(first, np.sort(X))  # no later call has written there
    assert not streamed
    np.testing.assert_array_equal(client.unique(X % 3, counts=True), np.unique(X % 3, return_counts=True))
    assert client.quantile(X, q=0.5) == np.median(X) and client.topk(X, 1)[1] == X.argmax()
    assert not client.sort(X, output="check")["sorted"] and sum(streamed) < 1000
    np.testing.assert_array_equal(client.search(X, sorted=client.sort(X, store=True)), X)
    assert client.sort([2, 1]) == [1, 2]
    with pytest.raises(sortyard.InvalidRequest):
        client.scan(X, op="prod")
    client.close()
    server.wait_idle()


def test_arrays_of_its_own_need_no_copy(start, backend, path, connect, streamed):
    server = start(backend, socket=path)
    client = connect(f"unix://{path}")
    items, out = client.empty(X.size + 9, X.dtype)[9:], client.empty((2, X.size), X.dtype)
    items[:] = X
    held = server.used()[1]
    assert held >= 3 * X.nbytes
    assert client.sort(items, out=out[1]).base is out[1].base
    client.scan(out[1], out=out[0])
    np.testing.assert_array_equal(out, [np.sort(X).cumsum(), np.sort(X)])
    assert client.sort(items, order="desc", out=items) is items
    np.testing.assert_array_equal(items, np.sort(X)[::-1])
    assert not streamed and server.used()[1] == held
    np.testing.assert_array_equal(client.sort(client.upload(X), out=items), np.sort(X))
    with pytest.raises(ValueError, match="float64"):
        client.rank(items, out=out[0])
    del out
    gc.collect()
    wait_for(lambda: server.used()[1] < 2 * X.nbytes)
    client.close()
    server.wait_idle()
    np.testing.assert_array_equal(items, np.sort(X))


def test_the_same_code_works_without_a_socket(plain, connect):
    client = connect(plain.url)
    out = client.empty(3, "i2")
    assert client.sort(np.array([3, 1, 2], "i2"), out=out) is out and out.tolist() == [1, 2, 3]


def test_budgets_and_keys_hold(start, path, connect):
    start(socket=path, host_memory_limit="3MiB", api_keys="one:secret-of-the-first")
    with pytest.raises(sortyard.Error) as refusal:
        connect(f"unix://{path}", "wrong").empty(10)
    assert refusal.value.status == 401
    client = connect(f"unix://{path}", "secret-of-the-first")
    with pytest.raises(sortyard.OutOfMemory):
        client.empty(1 << 20)
    np.testing.assert_array_equal(client.sort(X), np.sort(X))  # there is room for the job, but not for segments too


def test_a_client_outlives_its_server_and_a_server_its_client(start, path, connect, streamed):
    server = start(socket=path)
    client = connect(f"unix://{path}")
    items = client.empty(X.shape, X.dtype)
    items[:] = X
    client.sort(items)
    server.process.kill()
    server.process.wait()
    server = start(socket=path)
    np.testing.assert_array_equal(client.sort(items), np.sort(X))
    assert not streamed
    client.close()

    script = f"import sortyard, os; x = sortyard.Client('unix://{path}').empty(10**6); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), stdin=-1, stdout=-1) as caller:
        caller.stdout.readline()
        assert server.used()[1] > 8 * 10**6
        caller.kill()
    server.wait_idle()
    server.close()
    assert not path.exists()


@contextmanager
def shared(path, size, seals=SEALS, key=""):
    """The server's answer, and the segment's descriptor."""
    with socket.socket(socket.AF_UNIX) as link, open(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(HEADER + size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        link.connect(str(path))
        socket.send_fds(link, [f"\0Bearer {key}\n".encode()], [file.fileno()])
        with link.makefile() as lines:
            yield json.loads(lines.readline()), file


@pytest.mark.parametrize("seals", [0, fcntl.F_SEAL_SHRINK, SEALS & ~fcntl.F_SEAL_SHRINK, SEALS | fcntl.F_SEAL_WRITE])
def test_memory_that_could_shrink_or_not_be_written_is_refused(start, path, seals):
    server = start(socket=path)
    with shared(path, 100, seals) as (answer, _):
        assert answer["status"] == 400 and "F_SEAL_SHRINK" in answer["detail"]
    assert server.used() == (0, 0, 0)


def test_a_request_reaches_only_its_own_keys_memory(start, path):
    server = start(socket=path, api_keys="one:secret-of-the-first,two:secret-of-the-second")

    def sort(key, place):
        return server.post("sort", None, {"authorization": f"Bearer {key}", "sortyard-input": place}, dtype="int8")

    with shared(path, 100, key="secret-of-the-first") as (answer, _):
        assert sort("secret-of-the-first", f"{answer['id']} 90 10").content == bytes(10)
        problem(sort("secret-of-the-second", f"{answer['id']} 90 10"), 404, "not_found")
        for place in ("90 11", "-1 1", "0", "1 1 overlap", f"{2**64} 0"):
            problem(sort("secret-of-the-first", f"{answer['id']} {place}"), 400, "malformed_input")


def test_a_slow_or_meddling_caller_harms_only_itself(start, backend, path):
    server, floats = start(backend, socket=path), np.r_[X[:40_000] - 9.0, np.nan]
    with ExitStack() as stack:
        (source, file), (target, _) = (stack.enter_context(shared(path, floats.nbytes)) for _ in range(2))
        memory, pool = stack.enter_context(mmap.mmap(file.fileno(), 0)), stack.enter_context(ThreadPoolExecutor(1))
        http = stack.enter_context(httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), timeout=60))

        def sort(**headers):
            named = {f"sortyard-{name}": place for name, place in headers.items()}
            return http.post("http://localhost/v1/sort?dtype=float64", headers=named)

        slow = pool.submit(sort, input=f"{source['id']} 0 {floats.nbytes} overlap")
        wait_for(lambda: server.used()[2])
        time.sleep(0.1)
        server.check_works()
        memory[HEADER:] = floats.tobytes()
        memory[:8] = floats.nbytes.to_bytes(8, "little")
        assert slow.result().content == np.sort(floats).tobytes()

        for _ in range(3):
            job = pool.submit(
                sort, input=f"{source['id']} 0 {floats.nbytes}", output=f"{target['id']} 0 {floats.nbytes}"
            )
            while not job.done():
                memory[:] = os.urandom(len(memory))
                with pytest.raises(PermissionError):
                    file.truncate(0)
            assert job.result().headers["sortyard-output-bytes"] == str(floats.nbytes)
    server.check_works()
    server.wait_idle()
    assert server.status()["worker"]["restarts"] == 0
