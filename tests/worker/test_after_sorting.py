"""The programs of rank, unique, quantile and search agree with SciPy and NumPy, on every back end and at any budget."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.errors import Refused
from gpu.program import Program, ProgramBuilder
from gpu.tasks import FindDisorder, Sort, SortKey
from service.operations.rank.steps import add_ranks
from tests.support import after_sorting as expected
from tests.support import data, reference
from tests.support.after_sorting import compute
from tests.support.pieces import Bench
from tests.support.reference import assert_same_bits

RANK_METHODS = ["average", "min", "max", "dense", "ordinal"]
QUANTILE_METHODS = ["linear", "lower", "higher", "nearest", "midpoint"]
NUMBERS = ["?", *data.INTEGERS, *data.FLOATS]
CUTTINGS = [None, "if needed", "through disk"]

few = settings(max_examples=50)
cuttings = st.sampled_from([None, None, *CUTTINGS])
sizes = st.integers(0, 70) | st.sampled_from([127, 128, 1023, 1025, 8191, 8192])
bounds = st.none() | st.integers(-6, 6)
slices = st.just(slice(None)) | st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -3]))
shares = st.lists(st.sampled_from([0, 0.5, 1]) | st.floats(0, 1), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def bench(backend):
    return Bench(backend)


@st.composite
def laid_out(draw, dtypes=data.DTYPES, least=0):
    """In any shape, order of axes and byte order."""
    shape = draw(
        st.tuples(sizes.filter(lambda n: n >= least)) | st.lists(st.integers(least, 7), min_size=2, max_size=3)
    )
    x = draw(data.arrays(dtypes, size=st.just(int(np.prod(shape))))).reshape(shape, order=draw(st.sampled_from("CF")))
    return x.astype(x.dtype.newbyteorder(draw(st.sampled_from("<<>"))))


def orderings(x):
    keys = st.sampled_from([None] if x.dtype.kind == "M" else [None, None, "abs"])
    drawn = {"order": st.sampled_from(["asc", "desc"]), "nulls": st.sampled_from(["last", "first"]), "key": keys}
    return st.fixed_dictionaries(drawn).map(lambda options: {name: one for name, one in options.items() if one})


def axes(x):
    return st.none() | st.integers(-1, x.ndim - 1)


def text(cut):
    return ":".join("" if part is None else str(part) for part in (cut.start, cut.stop, cut.step))


def edges_of(count, rows, seed=0):
    return np.r_[0, np.sort(np.random.default_rng(seed).integers(0, count + 1, rows - 1)), count]


def assert_equal(got, wanted):
    """Which of two zeros or NaNs NumPy picks is chance."""
    np.testing.assert_array_equal(got, wanted, strict=True)


@few
@given(laid_out(), st.sampled_from(RANK_METHODS), slices, cuttings, st.data())
def test_ranks_are_scipys(bench, x, method, cut, cutting, more):
    axis, order = more.draw(axes(x)), more.draw(orderings(x))
    [got] = compute(bench, "rank", x, cutting, method=method, axis=axis, slice=text(cut), **order)
    assert_equal(got, expected.ranks(x, method, axis, **order)[cut])


@pytest.mark.parametrize(
    ("method", "cutting"), [*zip(RANK_METHODS, [None, *CUTTINGS, None], strict=True), ("dense", None)]
)
def test_ranks_of_long_and_ragged_rows(bench, method, cutting):
    x = (
        data.make("i4", 70_001, "small") * (np.arange(70_001) % 9 == 0) * data.make("i2", 70_001)
    )  # one run is very long
    assert_equal(compute(bench, "rank", x, cutting, method=method)[0], expected.ranks(x, method))
    edges = np.r_[0, 0, edges_of(3000, 200), x.size, x.size]
    rows = [expected.ranks(x[start:stop], method) for start, stop in pairwise(edges)]
    assert_equal(compute(bench, "rank", x, cutting, edges, method=method)[0], np.concatenate(rows))


def test_ranks_of_sorted_input(bench):
    assert_equal(compute(bench, "rank", np.arange(20_000, dtype="i2"))[0], np.arange(1.0, 20_001))


@pytest.mark.parametrize("method", ["average", "dense"])
def test_ranks_within_groups_by_two_keys(bench, method):
    groups, major, minor = (data.make("i1", 3001, "small", seed) for seed in range(3))
    sort = Sort(columns=("|i1",) * 3, shape=(3001,), keys=(SortKey(0), SortKey(1, True), SortKey(2)), returned=())
    build = ProgramBuilder()
    program = build.finish([add_ranks(build, sort, [build.input() for _ in range(3)], method, groups=1)])
    [got] = bench.run_program(program, [groups, major, minor])
    for group in set(groups):
        assert_equal(got[groups == group], expected.ranks((minor - 10 * major)[groups == group], method))


@few
@given(laid_out(), st.sampled_from(["first", "last"]), st.none() | st.integers(0, 9), slices, cuttings, st.data())
def test_distinct_items_are_numpys(bench, x, keep, top, cut, cutting, more):
    order, limit = more.draw(orderings(x)), more.draw(st.none() | st.integers(0, 40))
    given = {"keep": keep, "top": top, "limit": limit, "slice": (cut != slice(None) and text(cut)) or None, **order}
    given = {name: one for name, one in given.items() if one is not None}
    indices, counts = (column[:limit][cut] for column in expected.distinct(x, keep, top, **order))
    values, got_counts = compute(bench, "unique", x, cutting, counts=True, **given)
    assert_same_bits(values, x.ravel()[indices].astype(x.dtype.newbyteorder("<")))
    assert_equal(got_counts, counts)
    assert_equal(compute(bench, "unique", x, cutting, output="indices", **given)[0], indices)


@pytest.mark.parametrize("cutting", CUTTINGS)
@pytest.mark.parametrize("keep", ["first", "last"])
def test_distinct_items_of_runs_that_are_long_and_short(bench, keep, cutting):
    x = np.where(np.arange(90_001) % 5, -0.0, data.make("i2", 90_001)).astype("f4")
    x[-1] = 0
    for top in ({}, {"top": 50}):
        indices, counts = expected.distinct(x, keep, **top)
        values, got_counts = compute(bench, "unique", x, cutting, counts=True, keep=keep, **top)
        assert_same_bits(values, x[indices])
        assert_equal(got_counts, counts)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
@pytest.mark.parametrize("last", [16_383, 16_384])
def test_runs_that_end_at_the_edges_of_tiles(bench, dtype, last):
    counts = np.array([7, 1, 8, 16_367, 1, 1, 3 * 16_384 - 1, 16_384, last])
    x = np.arange(counts.size, dtype=dtype).repeat(counts)
    values, got_counts = compute(bench, "unique", x, counts=True)
    assert_equal(values, np.arange(counts.size, dtype=dtype))
    assert_equal(got_counts, counts)


def within_numpys_range(x):
    """Gaps between int64 overflow in NumPy, and it does not skip NaT."""
    is_wide = x.dtype.kind in "imM" and x.itemsize == 8
    return (x.astype("i8") >> 2).astype(x.dtype) if is_wide else x


@few
@given(laid_out(data.DTYPES[1:], least=1), shares, st.sampled_from(QUANTILE_METHODS), cuttings, st.data())
def test_quantiles_are_numpys(bench, x, q, method, cutting, more):
    x, axis = within_numpys_range(x), more.draw(axes(x))
    [got] = compute(bench, "quantile", x, cutting, q=q, method=method, axis=axis)
    assert_equal(got, expected.quantiles(x, q, method, axis))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_selected_quantiles_are_numpys(bench, dtype):
    random = np.random.default_rng(NUMBERS.index(dtype))
    for turn, pattern in enumerate(["random", "special", "few"]):
        x = within_numpys_range(data.make(dtype, 33_001 + turn, pattern, turn))
        if x.dtype.kind == "f" and pattern != "few":
            x[np.isnan(x)] = 0
        q, method = (
            random.random([15, 1, 5][turn]),
            random.choice(QUANTILE_METHODS[1:4] if dtype == "?" else QUANTILE_METHODS),
        )
        [got] = compute(bench, "quantile", x, CUTTINGS[turn], q=q.tolist(), method=method)
        assert_equal(got, expected.quantiles(x, q, method))
    if x.dtype.kind == "f":
        x[7] = -np.nan
        assert np.isnan(compute(bench, "quantile", x, q=0, method="lower")[0]).all()


@pytest.mark.parametrize("cutting", [None, "through disk"])
def test_quantiles_of_ragged_rows_skip_nat_and_name_an_empty_row(bench, cutting):
    x, edges = np.array([5, "NaT", 1, 2, "NaT", 9], "m8[s]"), np.array([0, 4, 4, 5, 6])
    [got] = compute(bench, "quantile", x, cutting, edges, q=[0.75, 1])
    assert_equal(got, np.array([[4, "NaT", "NaT", 9], [5, "NaT", "NaT", 9]], "m8[s]"))
    x = np.array([2**63 - 1, -(2**63), 0, 0, 3, 9])
    assert_equal(compute(bench, "quantile", x, cutting, np.array([0, 2, 2, 6]), q=0.5)[0], np.array([[0, np.nan, 1.5]]))
    with pytest.raises(Refused, match="empty row at index 1"):
        compute(bench, "quantile", x, cutting, edges, q=0.5, method="lower")


@few
@given(laid_out(), st.sampled_from(["left", "right"]), st.sampled_from(["asc", "desc"]), slices, cuttings, st.data())
def test_places_are_exact_for_any_two_types(bench, x, side, order, cut, cutting, more):
    own = x.dtype.newbyteorder("<").str
    haystack = more.draw(data.arrays([own] if x.dtype.kind in "mM" else [own] * 6 + NUMBERS, size=sizes))
    with np.errstate(all="ignore"):
        haystack = np.r_[haystack, x.ravel()[::2].astype(haystack.dtype)]  # so that many are equal or close
    haystack = haystack[reference.argsort(haystack, order)].astype(haystack.dtype.newbyteorder(x.dtype.byteorder))
    [got] = compute(
        bench, "search", x, cutting, haystack=haystack, sorted="it", side=side, order=order, slice=text(cut)
    )
    assert_equal(got, expected.places(x, haystack, side, order)[cut])
    if haystack.dtype == x.dtype and order == "asc":
        assert_equal(got, np.searchsorted(haystack, x, side)[cut])


@pytest.mark.parametrize("side", ["left", "right"])
def test_places_where_float64_would_round_and_among_other_units(bench, side):
    near = [2**power + step for power in (53, 63) for step in (-1025, -2, -1, 0, 1, 2)]
    columns = [np.array(near, "u8"), np.array(near, "f8"), np.array([-x for x in near[:10]][::-1] + near[:9], "i8")]
    for x, haystack in [*pairwise(columns), *pairwise(columns[::-1]), columns[::2]]:
        [got] = compute(bench, "search", x, haystack=haystack, sorted="it", side=side)
        assert_equal(got, expected.places(x, haystack, side))
    seconds = np.array([-2, -1, 0, 1, "NaT"], "M8[s]")
    fine = np.array([-2001, -1000, -999, -1, 0, 1, 1000, 1001, "NaT"], "M8[ms]")
    for x, haystack in (seconds, fine), (fine, seconds):
        [got] = compute(bench, "search", x, haystack=haystack, sorted="it", side=side)
        assert_equal(got, np.searchsorted(haystack.astype("M8[ms]"), x.astype("M8[ms]"), side))


@pytest.mark.parametrize("cutting", [None, "through disk"])
@pytest.mark.parametrize("index", [1, 32, 32_768, 39_999])
def test_a_search_names_the_first_item_out_of_order(bench, index, cutting):
    haystack = np.arange(40_000, dtype="i4")
    haystack[[index, -1]] = -1
    with pytest.raises(Refused, match=f"not sorted at index {index}$"):
        compute(bench, "search", np.arange(3), cutting, haystack=haystack, sorted="it")


@few
@given(
    st.sampled_from(data.DTYPES), st.integers(0, 300), st.booleans(), st.sampled_from([None, 0, 1, "ragged"]), st.data()
)
def test_disorder_by_two_keys_along_any_axis(bench, dtype, length, descending, axis, more):
    seed = more.draw(st.integers(0, 99))
    major, minor = data.make(dtype, 3 * length, "few", seed), data.make("i2", 3 * length, "small", seed)
    keys = expected.classes(major, "desc" if descending else "asc") * 10 + minor
    shape, edges = (length, 3) if axis == 0 else (3, length), edges_of(3 * length, 5, seed)
    places = np.arange(3 * length).reshape(shape)
    rows = {None: [places.ravel()], 0: places.T, 1: places, "ragged": np.split(places.ravel(), edges[1:-1])}[axis]
    order = np.arange(3 * length)
    for row in rows:
        order[row] = row[np.argsort(keys[row])]
    for place in more.draw(st.lists(st.integers(0, 3 * length - 1), max_size=2)) if length else ():
        order[place] = 0
    descents = [after for row in rows for before, after in pairwise(row) if keys[order[before]] > keys[order[after]]]
    task = FindDisorder(
        columns=(major.dtype.str, ">i2"),
        shape=shape,
        keys=(SortKey(0, descending), SortKey(1)),
        **({"ragged_rows": 5} if axis == "ragged" else {"axis": axis}),
    )
    [got] = bench.run_program(Program.of(task), [major[order], minor[order].astype(">i2"), edges])
    assert got.tolist() == [min(descents, default=-1)]


@pytest.mark.parametrize("count", [2**16 + 77, 2**21 + 77, 2**22 + 77])
def test_ranks_that_take_one_pass_or_two_to_go_back(bench, count):
    x = np.random.default_rng(0).integers(0, 250, count, np.uint8)
    [got] = compute(bench, "rank", x, method="min")
    assert_equal(got, np.r_[0, np.bincount(x).cumsum()][x] + 1)
