"""A small workload that launches every specialisation of every kernel, for compute-sanitizer."""

import mmap
from itertools import pairwise, product

import numpy as np
from msgspec.structs import replace

from gpu.csv_grammar import ISO_DATE, POINT_FRACTION
from gpu.cuda import cache
from gpu.cuda.backend import CudaBackend
from gpu.cuda.card import Card
from gpu.cuda.units import units
from gpu.places import Generated, packed
from gpu.planning import block_layout
from gpu.program import Program
from gpu.run import Run
from gpu.steps import run_whole
from gpu.tasks import (
    VIEW,
    Arrange,
    Distinct,
    FindCsvRows,
    FindDisorder,
    FindJsonRows,
    FindRuns,
    GatherText,
    JoinChunks,
    MarkPresent,
    Quantile,
    Rank,
    RankText,
    RowEnds,
    Scan,
    Search,
    Slot,
    Sort,
    SortKey,
    Take,
)
from tests.support import data, reference, texts
from tests.support.reference import assert_same_bits, assert_same_values
from tests.support.server import KERNEL_CACHE

TARGET = 4 << 20
COUNT = 33_001
EDGES = np.array([0, 0, 5, 700, 701, 12_000, 12_000, 12_040, COUNT])


def exercise(driver, compiler):
    """Returns the kernels that were never launched."""
    # Small thresholds, so that a few tiles take several launches and wide keys are repaired.
    driver.tuning = replace(driver.tuning, tiles_per_launch=3, repairs_from=1 << 14)
    wanted = units(driver.tuning)
    card = Card(driver, wanted, cache.build(wanted, compiler, KERNEL_CACHE), debug_sync=True)
    unused, launch = set(card._kernels), card.launch
    card.launch = lambda name, *args, **more: (
        unused.discard((name, more.get("variant", ()))) or launch(name, *args, **more)
    )
    arena = mmap.mmap(-1, 2 * TARGET)
    backend = CudaBackend(card, arena)

    def run_task(task, *arrays, made=None, result=-1):
        program = Program.of(task)
        arena[: sum(program.input_sizes)] = b"".join(x.tobytes() for x in arrays)
        layout = block_layout(program, backend.device)
        block = driver.allocate(layout.slots.size + layout.working_bytes)  # not rounded up, so an overrun shows
        sources, targets = packed(program.input_sizes, 0), packed(program.output_sizes, TARGET)
        lengths = run_whole(program, Run([made] if made else sources, targets, block, lambda stage: None), backend)
        driver.release(block)
        return np.frombuffer(arena, task.writes[result].dtype, lengths[result], targets[result].extents[0][0]).copy()

    def run(kind, *arrays, ragged=False, made=None, **fields):
        rows = {"shape": (COUNT,), "ragged_rows": EDGES.size - 1 if ragged else None}
        task = kind(columns=tuple(x.dtype.str for x in arrays), **rows | fields)
        return run_task(task, *arrays, *[EDGES] * ragged, made=made)

    by_first = {"keys": (SortKey(0),)}
    for dtype in ("u1", "i2", "i4", "i8", "f2", "f4", "f8"):
        x, values = data.make(dtype, COUNT), data.make("i8", COUNT, seed=1)
        order = reference.argsort(x)
        assert_same_bits(run(Sort, x, returned=(0,), **by_first), x[order])
        assert_same_bits(run(Sort, x, values, returned=(0, 1), **by_first), values[order])
        assert_same_bits(run(Sort, x, returned=(), indices=True, limit=9, **by_first), order[:9])
        moved = run(Sort, x, np.arange(COUNT), returned=(0, 1), in_place=True, **by_first)
        np.testing.assert_array_equal(x[moved], x[order])
        assert_same_bits(np.sort(moved), np.arange(COUNT))
        within_rows = np.concatenate([reference.argsort(x[start:stop]) for start, stop in pairwise(EDGES)])
        assert_same_bits(run(Sort, x, ragged=True, returned=(), indices=True, **by_first), within_rows)
    for dtype in ("i8", "f8"):
        x = data.make(dtype, COUNT)  # with a long run of ties, out of order
        x[:40] = (np.float64(1).view("i8") + np.arange(40)[::-1]).view(dtype)
        assert_same_bits(run(Sort, x, returned=(), indices=True, **by_first), reference.argsort(x))
        assert_same_bits(run(Sort, x, values, returned=(0, 1), **by_first), values[reference.argsort(x)])
        x = (values >> np.arange(COUNT) % 64).view(dtype)  # mostly one key, with others close to it
        x[np.arange(COUNT) % 50 > 0] = 0
        order = reference.argsort(x)
        assert_same_bits(run(Sort, x, returned=(0,), **by_first), x[order])
        assert_same_bits(run(Sort, x, returned=(), indices=True, **by_first), order)
        assert_same_bits(run(Sort, x, values, returned=(0, 1), **by_first), values[order])
    x = data.make(">i8", COUNT)
    assert_same_bits(run(Sort, x, returned=(), indices=True, **by_first), reference.argsort(x))
    assert_same_bits(run(Sort, x, x.astype("i2"), returned=(1,), **by_first), np.sort(x).astype("i2"))
    columns = run(Sort, x, shape=(61, 541), axis=0, returned=(0,), **by_first)
    assert_same_bits(columns, np.sort(x.reshape(61, 541), axis=0).ravel())
    assert_same_bits(run(Sort, values, made=Generated("iota", "<i8"), returned=(0,), **by_first), np.arange(COUNT))
    by_field = (SortKey(0, field=(1, "<u2")),)
    field = np.ndarray(COUNT, "<u2", x, 1, 8)
    assert_same_bits(run(Sort, x.view("V8"), keys=by_field, returned=(), indices=True), reference.argsort(field))

    steps = np.repeat(np.arange(EDGES.size - 1), np.diff(EDGES))
    assert_same_bits(run_task(FindRuns(columns=("<i8",), count=COUNT), steps), np.unique(EDGES))

    _after_sorting(run_task)

    words = texts.make("mixed", 3001) + texts.make("skewed", 500)
    text = (np.cumsum([0, *map(len, words)]), np.frombuffer(b"".join(words), "u1"))
    fields, picks = {"count": len(words), "size": text[1].size, "adjacent": True}, np.arange(len(words))[::-1]
    assert run_task(RankText(**fields), *text, result=0).tolist() == texts.ranks(words)
    gathering = GatherText(**fields, room=text[1].size + picks.size, picks=picks.size, terminator=b"\n")
    assert run_task(gathering, *text, picks).tobytes() == b"\n".join([*words[::-1], b""])

    joining, shifts = {"count": COUNT, "chunks": 2}, np.array([0, 7, 0, 7])
    offsets = np.r_[:7, : COUNT - 7].astype("<i4")
    assert_same_bits(run_task(JoinChunks(dtype="<i4", size=COUNT, **joining), offsets, shifts), np.arange(COUNT))
    views = run_task(JoinChunks(dtype=VIEW, **joining), np.full(4 * COUNT, 13, "<i4"), shifts).view("<i4")
    assert views[2::4].tolist() == [13] * 7 + [20] * (COUNT - 7)

    lines = np.frombuffer(b'a,"b\n,"\r\n' * 15_001, "u1")[:-2]
    cell_stops = run_task(FindCsvRows(size=lines.size, room=30_002, delimiter=ord(","), width=2, columns=(1,)), lines)
    assert_same_bits(cell_stops, np.arange(15_001) * 9 + 7)
    lines = np.frombuffer(b'"-1.25",2001-02-03\n' * 9000, "u1")[:-1]
    parsed = ((0, POINT_FRACTION), (1, ISO_DATE))
    parsing = FindCsvRows(size=lines.size, room=9000, delimiter=ord(","), comment=b"--", width=2, parsed=parsed)
    assert run_task(parsing, lines, result=-2).tolist() == [11_356] * 9000

    records = [b'{"\\u00e9":[%d,{"k":"]\\""}], "k" : -1.5e3,"%d":null}' % (n, n % 50) for n in range(2000)]
    for separator in (b"\n", b","):
        text = np.frombuffer(separator.join(records), "u1")
        task = FindJsonRows(size=text.size, separator=separator[0], room=2000, fields=(b"k",))
        assert run_task(task, text).tolist() == [2000]

    scans = [("i4", "sum"), ("i8", "prod"), ("f8", "prod"), ("f4", "sum"), ("f8", "sum")]
    for (dtype, op), ragged in product([*scans, *product(("i4", "i8", "f4", "f8"), ["max"])], (False, True)):
        x = data.make(dtype, COUNT, "small")
        if (dtype, op) == ("f8", "sum"):
            x[-9] = np.inf
        if (dtype, op) == ("f8", "prod"):
            x = np.copysign(1, x)
        rows = pairwise(EDGES if ragged else (0, COUNT))
        expected = np.concatenate([reference.scan(x[start:stop], op, overflow="wrap") for start, stop in rows])
        assert_same_values(run(Scan, x, ragged=ragged, op=op, out_dtype=expected.dtype.str, wrap=True), expected)
    return unused


def _after_sorting(run_task):
    key = {"keys": (SortKey(0),)}
    for dtype in ("u1", "i2", "i4", "i8", "f2", "f4", "f8"):
        x = data.make(dtype, 5001, "small")
        flat = {"columns": (x.dtype.str,), "shape": x.shape}
        assert run_task(FindDisorder(**flat, **key), x).tolist() == [np.argmax(x[1:] < x[:-1]) + 1]
        assert run_task(Quantile(**flat, q=(0.3,), method="lower", selects=True), x).tolist() == [np.sort(x)[1500]]

    x = data.make("i2", COUNT) // 16
    order = np.argsort(x, kind="stable")
    ordered, flat = x[order], {"columns": ("<i2",), "shape": x.shape}
    assert_same_bits(run_task(Distinct(**flat, **key, returned=(0,), counts=True), ordered), np.unique_counts(x).counts)
    assert_same_bits(run_task(Quantile(**flat, q=(0.3,), method="linear"), ordered), np.quantile(x, [0.3]))
    slot = Slot("<i2", COUNT)
    assert_same_bits(run_task(Search(needles=slot, sorted=slot), x, ordered), ordered.searchsorted(x))
    assert_same_bits(run_task(Arrange(dtype="<i2", shape=(61, 541), axes=(1, 0)), x), x.reshape(61, 541).T.ravel())
    assert_same_bits(run_task(MarkPresent(dtype="<i2", count=COUNT, absent=-1), x), np.arange(COUNT))
    assert_same_bits(run_task(Take(dtype="<i2", count=COUNT, filler=0), x, order), ordered)
    assert_same_bits(run_task(RowEnds(columns=("<i2",), shape=(61, 541), axis=0, filler=0), x), x[-541:])
    ranking = Rank(columns=("<i2", "<i8"), shape=x.shape, **key, method="min")
    assert_same_bits(run_task(ranking, ordered, order), ordered.searchsorted(x) + 1)
    along = np.arange(COUNT) % 541
    assert_same_bits(run_task(replace(ranking, shape=(61, 541), axis=1), along.astype("i2"), along), along + 1)


if __name__ == "__main__":
    from gpu.cuda.compiler import Nvrtc
    from gpu.cuda.driver import CudaDriver

    real = CudaDriver()
    assert not exercise(real, Nvrtc(real.tuning.arch))
    print("every kernel ran")
