"""Sorts one row that is longer than a piece, with every comparison made by the back end.

Pieces are sorted into runs, and every `stride`-th item of each run is a sample. Once the samples
are sorted too, they tell, to within a stride, where any rank of the result lies in each run. A
range of ranks is then the stable sort of those stretches, less a margin of known size at each end.
Ties fall in the order of the runs, so equal keys need no care and the whole is stable.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpu.memory.units import ceil_div
from gpu.places import Extents, Generated, Source, packed
from gpu.spill import pieces
from gpu.spill.lanes import Lane, Lanes, Piece
from gpu.spill.runs import Runs
from gpu.tasks import INDEX, Sort, width
from gpu.window import Window


class _SampleCounts:
    """How many of the first sorted samples come from each run. It only moves forwards."""

    def __init__(self, run_of_sample: NDArray[np.int64], runs: int) -> None:
        self._run_of_sample = run_of_sample
        self._counts = np.zeros(runs, np.int64)
        self._counted = 0

    def among_first(self, samples: int) -> NDArray[np.int64]:
        self._counts += np.bincount(self._run_of_sample[self._counted : samples], minlength=self._counts.size)
        self._counted = samples
        return self._counts


class Merge:
    def __init__(self, task: Sort, length: int, window: Window, lanes: Lanes, scratch: Extents, samples: int) -> None:
        """`window` is the ranks that are wanted, and `samples` an arena offset."""
        self._task = task
        self._length = length
        self._window = window
        self._lanes = lanes
        self._capacity = lanes.pieces.capacity
        self._runs = runs = Runs.of(length, window.span.stop, self._capacity)
        self._types = pieces.run_types(task)
        self._columns = packed(
            [runs.items * width(dtype) for dtype in self._types], scratch.extents[0][0], scratch.file
        )
        sample_types = (INDEX, *pieces.sample_types(task))
        self._sample_order, *self._samples = packed([runs.samples * width(dtype) for dtype in sample_types], samples)

    def sort(self, sources: Sequence[Source], targets: Sequence[Extents]) -> None:
        task, lanes = self._task, self._lanes
        sources = [
            *(sources[column] for column in pieces.run_columns(task)),
            *[Generated("iota", INDEX)] * task.indices,
        ]
        lanes.run(partial(self._sort_run, number, sources) for number in range(self._runs.number))
        sample_sort = pieces.sample_sort(task, self._runs.samples)
        lanes.run([lambda lane: lane.run(sample_sort, self._samples, [self._sample_order])])
        lanes.run(self._merges(targets))

    def _sort_run(self, number: int, sources: list[Source], lane: Lane) -> None:
        runs, storage, start = self._runs, self._lanes.storage, number * self._capacity
        stop, first = min(start + self._capacity, self._length), number * runs.length
        kept, widths = min(stop - start, runs.length), list(map(width, self._types))
        landings = lane.run(
            pieces.run_sort(self._task, stop - start, kept),
            [source.part(start, stop, size) for source, size in zip(sources, widths, strict=True)],
            [column.part(first, first + kept, size) for column, size in zip(self._columns, widths, strict=True)],
            is_final=False,
        )
        for samples, landing, size in zip(self._samples, landings, widths, strict=False):
            taken = storage.array(landing.extents[0][0], kept, f"V{size}")[:: runs.stride]
            offset = samples.extents[0][0] + number * runs.samples_per_run * size
            storage.array(offset, taken.size, f"V{size}")[:] = taken

    def _merges(self, targets: Sequence[Extents]) -> Iterator[Piece]:
        runs, wanted = self._runs, self._window.span
        run_of_sample = self._lanes.storage.array(self._sample_order.extents[0][0], runs.samples, INDEX)
        run_of_sample //= runs.samples_per_run
        below, through = (_SampleCounts(run_of_sample, runs.number) for _ in range(2))
        firsts = np.arange(runs.number) * runs.length
        lengths = np.minimum(runs.length, runs.items - firsts)
        for start in range(wanted.start, wanted.stop, self._capacity - runs.margin):
            stop = min(start + self._capacity - runs.margin, wanted.stop)
            if not self._window.within(start, stop, 0)[0].length:
                continue
            # The t-th sample's rank is at most t strides, and at least one stride less for each run.
            lows = np.maximum(below.among_first(start // runs.stride) - 1, 0) * runs.stride
            highs = np.minimum(through.among_first(ceil_div(stop, runs.stride) + runs.number) * runs.stride, lengths)
            window, before = self._window.within(start, stop, int(lows.sum()))
            stretches = list(zip((firsts + lows).tolist(), (highs - lows).tolist(), strict=True))
            yield partial(self._merge, stretches, window, before, targets)

    def _merge(
        self, stretches: list[tuple[int, int]], window: Window, before: int, targets: Sequence[Extents], lane: Lane
    ) -> None:
        task = pieces.merge_sort(self._task, sum(count for _, count in stretches), window)
        sources = []
        for column, size in zip(self._columns, map(width, self._types), strict=True):
            [(base, _)] = column.extents
            extents = tuple((base + first * size, count * size) for first, count in stretches if count)
            sources.append(Extents(extents, column.file))
        places = zip(targets, map(width, task.results), strict=True)
        lane.run(task, sources, [target.part(before, before + window.length, size) for target, size in places])
