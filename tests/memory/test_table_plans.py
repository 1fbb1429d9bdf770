"""Tables in small budgets: what spilling answers, and what plans and refusals say of it."""

import pyarrow as pa
import pytest

from tests.support.server import Server, problem
from tests.support.table_memory import measured_server, plan_and_peaks, sales, save
from tests.support.tables import read

ROWS = 80_000
JOBS = [
    ("tsv", "scan", {"column": "units", "group_by": "remark"}),
    ("jsonl", "sort", {"by": "remark"}),
    ("json", "sort", {"by": "price", "limit": 100}),
    ("arrow", "sort", {"by": "remark", "format": "parquet"}),
    ("parquet", "sort", {"by": "price", "group_by": "mode", "limit": 3, "format": "csv"}),
    ("parquet", "sort", {"by": "remark"}),
    ("arrow", "sort", {"by": "remark", "key": "natural"}),
    ("tsv", "unique", {"by": "remark", "key": "lower", "counts": True}),
    ("parquet", "rank", {"by": "price", "group_by": "mode"}),
    ("arrow", "quantile", {"column": "units", "group_by": "mode", "q": 0.5}),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("tables"), sales(ROWS)
    for format in {job[0] for job in JOBS}:
        save(table, folder / f"sales.{format}")
    return folder


@pytest.fixture(scope="module")
def roomy(root, tmp_path_factory):
    server = measured_server(tmp_path_factory.mktemp("roomy"), "cpu", 2, host_memory_limit="1GiB", data_root=root)
    yield server
    server.close()


@pytest.fixture(scope="module")
def tight(root, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("tight"), forked=True, host_memory_limit="8MiB", data_root=root)
    yield server
    server.close()


@pytest.fixture(scope="module")
def snug(root, tmp_path_factory):
    """Grouping takes about 10 MiB however few the rows are."""
    server = Server(tmp_path_factory.mktemp("snug"), forked=True, host_memory_limit="16MiB", data_root=root)
    yield server
    server.close()


def answer(response):
    """Batches and row groups may be cut differently."""
    assert response.status_code == 200, response.text
    return read(response) if "apache" in response.headers["content-type"] else response.content


@pytest.mark.parametrize(("format", "route", "options"), JOBS)
def test_a_plan_is_near_the_peak_and_spilling_gives_the_same_answer(roomy, snug, format, route, options):
    options = options | {"path": f"sales.{format}"}
    plan, whole, peaks = plan_and_peaks(roomy, route, **options)
    assert answer(snug.post(route, None, spill=True, **options)) == answer(whole)
    assert peaks["host"] <= plan["host_bytes"] <= 2 * peaks["host"]
    assert snug.plan(route, spill=True, **options)["fits"]


def test_a_csv_with_a_long_key_and_gaps_spills_as_its_refusal_says(tight, root):
    keys = [f"{'p' * 1000}{row * 7919 % 10007}" if row % 10 else "" for row in range(10_000)]
    (root / "long.csv").write_text("row,k\n" + "".join(f"{row},{key}\n" for row, key in enumerate(keys)))
    options = {"path": "long.csv", "by": "k", "output": "indices", "format": "arrows", "types": "k:string"}
    assert problem(tight.post("sort", None, **options), 507, "out_of_memory")["spill_fits"] is True
    order = answer(tight.post("sort", None, spill=True, **options))["index"].to_pylist()
    assert order == sorted(range(len(keys)), key=lambda row: (not keys[row], keys[row]))


def test_a_refusal_says_when_spilling_would_not_help(tight, root):
    """The partial sums of decimals are in the helper's own memory, which cannot spill."""
    save(pa.table({"x": pa.array(range(600_000)).cast(pa.decimal128(20, 0))}), root / "decimals.arrows")
    options = {"path": "decimals.arrows", "column": "x"}
    assert problem(tight.post("scan", None, **options), 507, "out_of_memory")["spill_fits"] is False
    assert not tight.plan("scan", spill=True, **options)["fits"]
    problem(tight.post("scan", None, spill=True, **options), 507, "out_of_memory")


def test_a_refusal_makes_no_promise_for_a_body_that_it_has_not_read(tight):
    refusal = problem(tight.post("sort", b"k\n" + b"1\n" * 5_000_000, format="csv"), 507, "out_of_memory")
    assert refusal["spill_fits"] is None
