"""What a dataset's description tells, its rows, and sorts that find it in order already."""

import io
import json
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import tables
from tests.support.server import load, npy, npz, problem

TABLE = pa.table({"k": [3, None, 1, 3, 2], "a,b": ["x", "y", "z", "w", "v"]})
X = np.random.default_rng(0).integers(-50, 50, 1000).astype("f4")


@pytest.fixture(autouse=True)
def leaving_no_datasets(request):
    shared = [request.getfixturevalue(name) for name in ("server", "plain") if name in request.fixturenames]
    yield
    for server in shared:
        for dataset in server.http.get("/v1/datasets").json():
            server.http.delete(f"/v1/datasets/{dataset['id']}")


def parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def upload(server, body, **options):
    response = server.http.post("/v1/datasets", content=body, params=options)
    assert response.status_code == 201, response.text
    return response.json()


def rows(server, dataset, **options):
    return server.http.get(f"/v1/datasets/{dataset['id']}/rows", params=options)


def facts(description):
    return [description[name] for name in ("shape", "dtype", "columns", "sorted_by")]


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        (npy(np.zeros((2, 3), ">i2")), {}, [[2, 3], "int16", None]),
        (bytes(12), {"dtype": "float32"}, [[3], "float32", None]),
        ("[[1,2],[3,4]]", {}, [[2, 2], "int64", None]),
        (parquet(TABLE), {}, [[5], None, ["k", "a,b"]]),
        (npz(a=X, b=X), {}, [[1000], None, ["a", "b"]]),
        ('k;"x y"\n1;2\n', {}, [None, None, ["k", "x y"]]),
        ('{"a":1}\n{"b":2}\n', {}, [None, None, ["a", "b"]]),
        (parquet(TABLE)[:-20] + parquet(TABLE)[-8:], {}, [None, None, None]),
    ],
    ids=["npy", "raw", "json", "parquet", "npz", "csv", "jsonl", "damaged"],
)
def test_an_upload_is_described(plain, body, options, expected):
    assert facts(upload(plain, body, **options)) == [*expected, None]
    id = upload(plain, b"", size=len(body), durable=False, **options)["id"]
    plain.http.put(f"/v1/datasets/{id}", content=body).raise_for_status()
    assert facts(plain.http.get(f"/v1/datasets/{id}").json()) == [*expected, None]


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("order", "CF")
def test_rows_of_an_array(server, durable, order):
    x = np.arange(600, dtype=">i4").reshape(50, 4, 3).copy(order)
    dataset = upload(server, npy(x), durable=durable)
    for cut in (slice(None), slice(3), slice(-5, 48), slice(None, None, -7), slice(9, 2)):
        response = rows(server, dataset, slice=f"{cut.start}:{cut.stop}:{cut.step}".replace("None", ""))
        np.testing.assert_array_equal(load(response), x[cut])
    assert rows(server, dataset, slice=":1", format="json").json() == x[:1].tolist()
    for options in ({"columns": "k"}, {"format": "raw"}, {"order": "desc"}):
        problem(rows(server, dataset, **options), 422, "invalid_option")


def test_rows_of_other_kinds(server):
    assert rows(server, upload(server, '[["b",null],[],["a"]]'), slice="::-2").json() == [["a"], ["b", None]]
    assert rows(server, upload(server, npy(np.arange(3))), slice="1:", format="csv").text == "values\n1\n2\n"
    assert rows(server, upload(server, 'k,v\n"1",a\n2, b\n3,c\n'), slice=":2").text == 'k,v\n"1",a\n2, b\n'
    picked = rows(server, upload(server, parquet(TABLE)), slice="-2:", columns="a,b", format="json")
    assert picked.json() == {"a,b": ["w", "v"]}
    problem(rows(server, {"id": "ds_none"}), 404, "not_found")


def test_rows_of_a_dataset_beyond_both_budgets(start):
    server, x = start(host_memory_limit="8MiB", device_memory_limit="1MiB"), np.arange(3_000_000)
    np.testing.assert_array_equal(load(rows(server, upload(server, npy(x)), slice="::-5000")), x[::-5000])


def sort_again(server, dataset, **options):
    """The algorithm that answered, once its answer is found to be that of the same bytes as a body."""
    found = server.post("sort", None, dataset=dataset["id"], **options)
    expected = server.post("sort", server.http.get(f"/v1/datasets/{dataset['id']}/data").content, **options)
    assert found.status_code == expected.status_code == 200, found.text
    if "apache" in found.headers["content-type"]:
        assert tables.read(found).equals(tables.read(expected))
    else:
        assert found.content == expected.content
    return found.headers["sortyard-algorithm"]


@pytest.mark.parametrize("durable", [True, False])
def test_a_sorted_array_is_only_read(server, durable):
    dataset = server.post("sort", X, order="desc", key="abs", store=True, durable=durable).json()
    assert facts(dataset) == [
        [1000],
        "float32",
        None,
        [{"column": None, "order": "desc", "nulls": "last", "key": "abs"}],
    ]
    same = {"order": "desc", "key": "abs"}
    for options in ({}, {"limit": 5}, {"limit": 700, "slice": "::-3"}, {"limit": 0}, {"format": "json"}):
        assert sort_again(server, dataset, **same, **options) == "read"
    assert server.plan("sort", dataset=dataset["id"], **same)["device_bytes"] == 0
    for options in ({}, {"order": "desc"}, same | {"output": "indices"}):
        assert sort_again(server, dataset, **options) == "radix"
    copy = server.post("sort", None, dataset=dataset["id"], store=True, durable=durable, **same).json()
    server.http.delete(f"/v1/datasets/{dataset['id']}")
    assert copy["sorted_by"] == dataset["sorted_by"] and sort_again(server, copy, **same) == "read"


def test_a_sorted_table_is_only_read(server):
    keys = {"by": ["k", "a,b"], "order": ["desc", "asc"]}
    dataset = server.post("sort", parquet(TABLE), store=True, **keys).json()
    assert dataset["columns"] == ["k", "a,b"]
    assert [(key["column"], key["order"]) for key in dataset["sorted_by"]] == [("k", "desc"), ("a,b", "asc")]
    for options in (keys, {"by": "k", "order": "desc"}, keys | {"limit": 2, "columns": "k", "format": "csv"}):
        assert sort_again(server, dataset, **options) == "read"
    for options in ({"by": "k"}, {"by": "a,b"}, keys | {"nulls": "first"}, {"by": "a,b", "group_by": "k"}):
        assert sort_again(server, dataset, **options) != "read"


def test_an_order_that_may_not_hold_is_not_trusted(plain):
    for body, options in [(X, {"slice": "::-1"}), (X, {"output": "indices"}), (X.reshape(2, -1), {})]:
        assert plain.post("sort", body, store=True, **options).json()["sorted_by"] is None
    assert plain.post("sort", parquet(TABLE), by="k", columns="a,b", store=True).json()["sorted_by"] is None
    swapped = plain.post("sort", X.astype(">f4"), store=True).json()
    assert sort_again(plain, swapped, format="raw") == "radix"
    as_text = plain.post("sort", json.dumps({"k": ["9", "10"]}), by="k", format="csv", store=True).json()
    assert plain.post("sort", None, dataset=as_text["id"], by="k").text == "k\n9\n10\n"


def test_what_is_known_outlives_the_server(start, tmp_path):
    first = start(folder=tmp_path)
    known = [upload(first, parquet(TABLE)), first.post("sort", X, store=True).json()]
    first.close()
    second = start(folder=tmp_path)
    assert second.http.get("/v1/datasets").json() == known and sort_again(second, known[1]) == "read"


def test_a_sorted_dataset_is_copied_to_another_file_system(start):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        server = start(data_root=root)
        id = server.post("sort", X, store=True).json()["id"]
        assert server.post("sort", None, dataset=id, out_path="x.npy").json()["shape"] == [1000]
        np.testing.assert_array_equal(np.load(f"{root}/x.npy"), np.sort(X))
