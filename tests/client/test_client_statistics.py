"""Ranks, distinct values and the rest come back as the kind of thing that was sent."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import rankdata

from tests.support.server import environment

ITEMS = np.random.default_rng(0).integers(0, 9, (4, 50))
FRAME = pd.DataFrame({"g": ["b", "a", "b", "a"], "t": [2, 9, 1, 3], "v": [1.0, None, 4.0, 2.0]}, index=list("wxyz"))


@pytest.fixture
def client(connect, plain):
    return connect(plain.url)


def test_arrays(client):
    assert np.array_equal(client.rank(ITEMS, axis=0), rankdata(ITEMS, axis=0))
    assert np.array_equal(client.unique(ITEMS, counts=True), np.unique(ITEMS, return_counts=True))
    assert client.unique(["b", "a", "b"], top=1) == (["b"], [2])
    assert np.array_equal(client.quantile(ITEMS, q=[0.1, 0.5]), np.quantile(ITEMS, [0.1, 0.5], axis=-1))
    assert np.array_equal(client.search(ITEMS, sorted=client.upload(np.array([2, 5]))), np.searchsorted([2, 5], ITEMS))
    assert np.array_equal(client.scan(ITEMS, output="totals", axis=0, slice="1::2"), ITEMS.sum(axis=0)[1::2])
    assert np.array_equal(client.scan(ITEMS, output="totals", op="min", reverse=True), ITEMS.min(axis=1))
    assert client.scan([1, 2], output="totals") == [3]
    assert client.sort(np.sort(ITEMS), output="check") == {"sorted": True, "index": None}


def test_a_list_of_arrays_is_ragged_rows(client):
    rows = [np.array([3, 1, 2]), np.array([], int), np.array([5, 4])]
    assert [row.tolist() for row in client.sort(rows)] == [[1, 2, 3], [], [4, 5]]
    values, indices = client.topk(rows, 1)
    assert ([row.tolist() for row in values], [row.tolist() for row in indices]) == ([[3], [], [5]], [[0], [], [0]])
    assert [row.tolist() for row in client.result(client.submit("scan", rows))] == [[3, 4, 6], [], [5, 9]]
    with pytest.raises(TypeError, match="one dtype"):
        client.sort([np.array([1]), np.array([0.5])])


def test_tensors(client):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[3.0, 1.0], [2.0, 4.0]], requires_grad=True).T
    assert torch.equal(client.sort(tensor), tensor.sort().values)
    assert client.plan("sort", tensor).fits
    assert all(map(torch.equal, client.topk(tensor, 1), tensor.topk(1)))
    half = tensor.to(torch.bfloat16)
    assert torch.equal(client.sort(half), half.sort().values)
    assert torch.equal(client.scan(half, out_dtype=torch.float32), tensor.cumsum(1))
    assert torch.equal(client.sort([half[0], half[1, :1]])[0], half[0].sort().values)
    assert torch.equal(client.sort([tensor[0], tensor[1, :1]])[0], torch.tensor([2.0, 3.0]))


def test_pandas_keeps_its_index(client):
    assert client.rank(FRAME, by="v", group_by="g").equals(FRAME.assign(rank=FRAME.groupby("g")["v"].rank()))
    assert client.rank(FRAME["t"], method="min").equals(FRAME["t"].rank().astype(int))
    assert client.unique(FRAME, by="g", keep="last", counts=True).equals(FRAME.loc[["z", "y"]].assign(count=2))
    values, counts = client.unique(FRAME["g"], counts=True)
    assert (values.to_dict(), counts.tolist()) == ({"x": "a", "w": "b"}, [2, 2])
    filled = FRAME.sort_values("t").groupby("g")["v"].ffill()
    assert client.scan(FRAME, column="v", op="fill", by="t", group_by="g").equals(FRAME.assign(v_fill=filled))
    assert client.scan(FRAME, column="g", op="count")["g_count"].tolist() == [1, 2, 3, 4]
    totals = client.scan(FRAME, column="v", group_by="g", output="totals")
    assert totals.to_dict("list") == {"g": ["a", "b"], "v_sum": [2, 5]}
    assert client.quantile(FRAME["t"], q=0.5).tolist() == [2.5]
    assert client.sort(FRAME, by="t", output="check") == {"sorted": False, "index": 2}
    names = pd.Series(pd.Categorical(["f10", "F2"], ["f10", "F2"]))
    assert client.sort(names, key="natural").tolist() == ["F2", "f10"]


def test_polars_and_arrow(client):
    assert client.rank(pl.Series("s", [30, 10, 30])).equals(pl.Series("s", [2.5, 1, 2.5]))
    assert client.unique(pl.DataFrame({"a": [1, 1, 0], "b": ["x", "x", "y"]})).rows() == [(0, "y"), (1, "x")]
    assert client.unique(pa.array([3, 1, 3]), counts=True) == (pa.array([1, 3]), pa.array([1, 2]))


def test_the_top_rows_of_a_dataset(client):
    rows, positions = client.topk(client.upload(pa.table({"k": [5, 9, 7], "v": list("abc")})), 2, by="k")
    assert (rows.to_pydict(), positions.tolist()) == ({"k": [9, 7], "v": ["b", "c"]}, [1, 2])


@pytest.mark.parametrize(
    ("flags", "printed", "warns"),
    [([], b"pear\napple\nfig\n", True), (["--lines"], b"apple\nfig\npear\n", False), (["--by=pear"], None, False)],
)
def test_the_command_reads_a_pipe_and_tells_of_a_guessed_header(plain, flags, printed, warns):
    words = [sys.executable, "-m", "sortyard", "sort", "--url", plain.url, *flags]
    done = subprocess.run(words, input=b"pear\nfig\napple\n", capture_output=True, env=environment(), check=True)
    assert printed in (None, done.stdout) and (b"header" in done.stderr) == warns


def test_bfloat16_comes_back_as_it_went(client):
    items = np.array([[3, -1.5, 2], [0.25, 9, 0.25]], ml_dtypes.bfloat16)
    floats = items.astype(np.float32)

    def same(found, expected):
        assert found.dtype == items.dtype
        np.testing.assert_array_equal(found.astype(np.float32), expected)

    same(client.sort(items.T), np.sort(floats.T))
    same(client.topk(items, 1)[0], [[3], [9]])
    same(client.unique(items, counts=True)[0], np.unique(floats))
    same(client.scan([items[0], items[1, :2]])[1], [0.25, 9.25])
    same(client.scan(floats, out_dtype=ml_dtypes.bfloat16), floats.cumsum(1))
    same(client.result(client.submit("sort", items)), np.sort(floats))
    stored = client.upload(items)
    same(client.download(client.sort(stored, store=True)), np.sort(floats))
    assert client.plan("sort", items).fits


def test_a_dataset_tells_what_it_holds_and_gives_its_rows(client):
    table = pa.table({"k": [2, 1, 3], "v": ["b", "a", "c"]})
    stored = client.sort(table, by="k", store=True)
    assert (stored.shape, stored.columns, stored.sorted_by[0]["column"]) == ((3,), ["k", "v"], "k")
    assert client.rows(stored, slice=slice(1, None), columns="v").to_pydict() == {"v": ["b", "c"]}
    assert client.rows(client.upload(np.arange(9)), slice="::4").tolist() == [0, 4, 8]
