"""The sizes at which other GPU sorts have failed. They take tens of GiB on the card and the host: run them alone."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pyarrow as pa
import pytest

import sortyard
from benchmarks.large_data import PairCheck, scrambled, slices
from sortyard._wire import RAW, Payload
from tests.support.neighbour import card_taken
from tests.support.server import problem, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.whole_card, pytest.mark.slow]

MIB, GIB = 1 << 20, 1 << 30
PAST_32_BITS = 2**32 + 1000


@pytest.fixture
def roomy(cp):
    if psutil.virtual_memory().total < 120 * GIB or cp.cuda.runtime.memGetInfo()[1] < 70 * GIB:
        pytest.skip("needs 120 GiB of host memory and 70 GiB on the card")
    return cp


def stored_slices(server, id, dtype, count, cp):
    """A raw dataset's items on the card, a slice at a time."""
    import cupyx

    buffer = cupyx.empty_pinned(next(slices(count))[1], dtype)

    def fetch(first, part):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            span = f"bytes={first * part.itemsize}-{(first + part.size) * part.itemsize - 1}"
            connection.request("GET", f"/v1/datasets/{id}/data", headers={"range": span})
            assert connection.getresponse().readinto(part.view("u1").data) == part.nbytes

    with ThreadPoolExecutor(8) as pool:
        for start, stop in slices(count):
            parts = np.array_split(buffer[: stop - start], 8)
            list(pool.map(fetch, np.cumsum([start, *map(len, parts)]).tolist(), parts))
            yield start, cp.array(buffer[: stop - start], blocking=True)
    server.http.delete(f"/v1/datasets/{id}").raise_for_status()


def stored(server, route, **options):
    response = server.post(route, None, store=True, durable=False, format="raw", **options)
    assert response.status_code == 201, response.text
    print(route, options, response.headers["sortyard-algorithm"], response.headers["server-timing"])
    return response.json()["id"]


def test_pairs_on_a_card_of_904_mib(start, cp):
    server = start("cuda", device_memory_limit="904MiB")
    with sortyard.Client(server.url) as client:

        def check(count, **options):
            keys = (scrambled(cp.arange(count)) >> np.uint64(32)).astype("u4")
            body = Payload([keys.get().view("u1").data, np.arange(count, dtype="u4").view("u1").data], RAW)
            got_keys, positions = map(cp.asarray, client.sort(body, dtype="uint32", value_dtype="uint32", **options))
            order = PairCheck(count)
            order.add(got_keys, positions)
            assert order.passed() and (keys[positions] == got_keys).all()

        check(40_000_000)
        with pytest.raises(sortyard.OutOfMemory) as refusal:
            check(100_000_000)
        assert (refusal.value.status, refusal.value.resource, refusal.value.spill_fits) == (507, "device", True)
        check(100_000_000, spill=True)
    assert server.status()["memory"]["device"]["peak_bytes"] <= 904 * MIB


def test_550_million_records_are_refused_again_and_again_and_then_sorted(start, roomy):
    count, cp = 550_000_000, roomy
    dtype = np.dtype([("k", "f4"), ("position", "u4"), ("other", "u4")])

    def rows_at(positions):
        words = scrambled(positions)
        keys = (words >> np.uint64(40)).astype("f4") / 7
        return cp.stack([keys.view("u4"), positions.astype("u4"), words.astype("u4")], axis=1)

    table = np.empty(count, dtype)
    for first, stop in slices(count):
        rows_at(cp.arange(first, stop)).get(out=table[first:stop].view("u4").reshape(-1, 3))
    cp.get_default_memory_pool().free_all_blocks()

    def refuse(server, id, times, retryable):
        def footprint():
            return server.used(), [(p.pid, p.num_fds(), p.memory_info().rss) for p in server.family()]

        readings = []
        for _ in range(times):
            refusal = problem(server.post("sort", None, dataset=id, by="k"), 507, "out_of_memory")
            assert (refusal["resource"], refusal["retryable"]) == ("device", retryable)
            readings.append(footprint())
        assert readings[-1][0] == readings[1][0] and server.status()["worker"]["restarts"] == 0
        for before, after in zip(readings[1][1], readings[-1][1], strict=True):
            assert after[0] == before[0] and after[1] <= before[1] and after[2] < before[2] + 8 * MIB

    small = start("cuda", device_memory_limit="8GiB")
    with sortyard.Client(small.url) as client:
        refuse(small, client.upload(table, durable=False).id, 20, retryable=False)
    small.close()

    server = start("cuda", device_memory_limit="20GiB")
    pid = server.worker_pid()
    with sortyard.Client(server.url) as client:
        dataset = client.upload(table, durable=False)
        del table
        with card_taken():
            refuse(server, dataset.id, 10, retryable=True)
        wait_for(lambda: cp.cuda.runtime.memGetInfo()[0] > 30 * GIB)
        got = client.download(client.sort(dataset, by="k", store=True, durable=False))
    order = PairCheck(count)
    for first, stop in slices(got.size):
        rows = cp.asarray(got[first:stop].view("u4").reshape(-1, 3))
        assert (rows == rows_at(rows[:, 1])).all()
        order.add(rows[:, 0], rows[:, 1])  # floats that are not negative order as their bits do
    assert order.passed() and server.worker_pid() == pid


def test_past_32_bits(start, roomy):
    """One server, so that the host's pages are taken once. A card under 110 GiB spills the argsort."""
    server, cp = start("cuda"), roomy
    random = {"generate": "random", "dtype": "uint32", "shape": PAST_32_BITS}
    indices = stored(server, "sort", output="indices", spill=True, **random)
    values = stored(server, "sort", **random)
    order, highest = PairCheck(PAST_32_BITS), 0
    both = (stored_slices(server, id, dtype, PAST_32_BITS, cp) for id, dtype in [(indices, "i8"), (values, "u4")])
    for (_, positions), (_, keys) in zip(*both, strict=True):
        assert (scrambled(positions) >> np.uint64(32) == keys).all()
        order.add(keys, positions)
        highest = max(highest, int(positions.max()))
    assert order.passed() and highest == PAST_32_BITS - 1

    with sortyard.Client(server.url) as client:
        for count in (2_150_602_529, PAST_32_BITS):
            x = np.tile(np.tile(np.array([2, 0, 1], "u1"), MIB), count // (3 * MIB) + 1)[:count]
            dataset = client.upload(x, durable=False)
            for first, sums in stored_slices(server, stored(server, "scan", dataset=dataset.id), "u8", count, cp):
                at = cp.arange(first, first + sums.size, dtype="u8")
                assert (sums == at // 3 * 3 + 2 + (at % 3 == 2)).all()
            client.delete(dataset)


def test_counts_past_32_bits(start, roomy):
    server, tail = start("cuda"), {"slice": "-2:", "format": "json"}
    ones = {"generate": "ones", "dtype": "uint8", "shape": PAST_32_BITS}
    cycle = ones | {"generate": "iota"}  # 0 to 255, over and over

    def answer(route, **options):
        response = server.post(route, None, **{"format": "json"} | options)
        assert response.status_code == 200, response.text
        return response.json()

    assert answer("unique", counts=True, **ones) == {"values": [1], "counts": [PAST_32_BITS]}
    assert answer("unique", counts=True, slice="231:233", **cycle)["counts"] == [2**24 + 4, 2**24 + 3]
    assert answer("quantile", q=[0.5, 1], method="lower", **cycle) == [127, 255]
    assert answer("scan", op="count", **tail, **ones) == [PAST_32_BITS - 1, PAST_32_BITS]
    haystack = stored(server, "sort", **cycle)
    assert server.post("search", "[255, 256]", sorted=haystack).json() == [PAST_32_BITS - 2**24 - 3, PAST_32_BITS]


def test_positions_past_32_bits_in_pieces_and_in_place(start, roomy):
    query = {"generate": "iota", "dtype": "float64", "shape": PAST_32_BITS, "order": "desc", "limit": 2000}
    expected = PAST_32_BITS - 1 - np.arange(2000)
    server = start("cuda", device_memory_limit="2GiB")
    assert np.array_equal(server.sort(None, output="indices", spill=True, **query), expected)
    server = start("cuda", device_memory_limit="40GiB")
    assert np.array_equal(server.sort(None, algorithm="quick", stable=False, **query), expected)


@pytest.mark.parametrize("threads", [None, 256])
def test_quick_with_keys_that_fill_85_percent_of_the_budget(start, cp, threads):
    server = start("cuda", rigged=True, device_memory_limit=GIB, env={"TEST_MAX_THREADS": str(threads or "")})
    keys = scrambled(cp.arange(int(0.85 * GIB) // 4)).astype("i4")
    with sortyard.Client(server.url) as client:
        assert client.plan("sort", dtype="int32", shape=keys.size).algorithm == "quick"
        assert (cp.asarray(client.sort(keys.get(), spill=False)) == cp.sort(keys)).all()
    assert server.status()["worker"]["restarts"] == 0


@pytest.mark.parametrize("cell_bytes", [1000, 800_000_000])
def test_over_2_gib_of_text_in_a_column(start, cell_bytes):
    server, per_chunk = start("cuda"), 800_000_000 // cell_bytes
    numbers = np.random.default_rng(0).permutation(3 * per_chunk)

    def texts(numbers):
        """Each is its number in 8 digits, again and again."""
        digits = np.char.zfill(numbers.astype("S8"), 8).view("u8")
        data, ends = np.repeat(digits, cell_bytes // 8), np.arange(numbers.size + 1, dtype="i4") * cell_bytes
        return pa.Array.from_buffers(pa.string(), numbers.size, [None, pa.py_buffer(ends), pa.py_buffer(data)])

    table = pa.table({"n": numbers, "s": pa.chunked_array(map(texts, np.split(numbers, 3)))})
    expected = pa.table({"n": np.sort(numbers), "s": pa.chunked_array(map(texts, np.split(np.sort(numbers), 3)))})
    with sortyard.Client(server.url) as client:
        assert client.sort(table, by="n").equals(expected)
        assert client.sort(table, by="s").equals(expected)
