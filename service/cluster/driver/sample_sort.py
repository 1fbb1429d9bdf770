"""Sorts each part into a run, cuts the runs at splitters, and merges the pieces of each range into an output part.

Every run times every range is a task, so many ranges are reached in rounds: each cuts a group of runs into a few
smaller groups.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple, TypeVar

from distributed import Future

from gpu.memory.units import ceil_div, round_up
from service.cluster import messages as m
from service.cluster.driver.session import Session
from service.cluster.driver.survey import survey
from service.cluster.driver.target import Target, for_steps
from service.cluster.worker import sort_tasks as tasks
from service.options import SortOptions

T = TypeVar("T")

_MOST_RANGES = 64  # that a run is cut into at once
# Samples for each run and range. A range then misses its share by at most about 1/16 of it, whatever the keys.
_SAMPLES = 16
# A table's row takes at least this much to sort, for its position and its keys' nulls.
_LEAST_ROW_BYTES = 16
# Dask leaves tasks of this name on the worker that has their input.
_PIECE = "split-stage"


class _Run(NamedTuple):
    block: Future
    rows: int


class _Group(NamedTuple):
    """The rows of some consecutive output parts, in blocks that are in the input's order."""

    blocks: list[_Run]
    parts: range


def sort(session: Session, options: SortOptions, job: m.Job) -> m.Done:
    return _Sort(session, options, job).run()


class _Sort:
    def __init__(self, session: Session, options: SortOptions, job: m.Job) -> None:
        self._session, self._job, self._asked, self._limit = session, job, options.parts, options.limit
        # Stable in any case: a task that runs again must give the same rows.
        self._options = for_steps(options, job).model_copy(update={"parts": None, "stable": True})
        self._input, self._layout = survey(session, self._options, job.paths)
        is_table, self._rows = self._layout.schema is not None, sum(part.rows for part in self._input)
        row_bytes = max(sum(part.size for part in self._input) / max(1, self._rows), _LEAST_ROW_BYTES * is_table, 1)
        self._part_rows = max(1, int(session.part_bytes / row_bytes))
        between = {"format": "arrows" if is_table else "npy", "columns": self._layout.columns}
        self._first_options = self._options.model_copy(update=between)
        # A size that was chosen here, from an estimate, should not end in a 507.
        self._spills = job.spills or (options.spill is None and options.parts is None)
        self._merge_options = self._first_options.model_copy(update={"spill": self._spills})

    def run(self) -> m.Done:
        session = self._session
        if self._limit is not None and min(self._limit, self._rows) <= self._part_rows:
            groups, algorithm = [_Group(self._fewest(self._first_runs(0.9)), range(1))], "select"
        else:
            groups, algorithm = self._shuffled(), "sample"
        target = Target(self._job, self._options, len(groups))
        count = len(groups)
        return m.Done(
            target.listed(session.results(self._writes(groups, target), count, 1.0)), algorithm, session.device
        )

    def _kept(self, rows: int) -> int:
        return rows if self._limit is None else min(rows, self._limit)

    def _first_runs(self, until: float) -> list[_Run]:
        """Small parts are sorted together, but not so many that a thread is left idle."""
        session, most = self._session, min(self._part_rows, self._rows // self._session.threads)
        lots = list(_lots(self._input, [part.rows for part in self._input], most))
        submitted = (
            session.submit(tasks.sort_parts, self._merge_options if lot[1:] else self._first_options, self._layout, lot)
            for lot in lots
        )
        blocks = session.finished(submitted, len(lots), until)
        return [
            _Run(block, self._kept(sum(part.rows for part in lot))) for block, lot in zip(blocks, lots, strict=True)
        ]

    def _fewest(self, runs: list[_Run]) -> list[_Run]:
        """Merges the runs' first rows in a tree, until one task can take what is left."""
        while len(lots := list(_lots(runs, [run.rows for run in runs], 2 * self._part_rows))) > 1:
            runs = self._merged(deque(lots), None)
        return runs

    def _merged(self, lots: deque[list[_Run]], until: float | None) -> list[_Run]:
        rows = [self._kept(sum(run.rows for run in lot)) for lot in lots]
        submitted = (
            self._session.submit(tasks.merge, self._merge_options, *(run.block for run in lots.popleft())) for _ in rows
        )
        return list(map(_Run, self._session.finished(submitted, len(rows), until), rows))

    def _shuffled(self) -> list[_Group]:
        """One group for each output part."""
        workers, rounds = self._session.workers, 1
        count = self._asked or round_up(ceil_div(max(1, self._rows), self._part_rows), workers)
        while _MOST_RANGES**rounds < count:
            rounds += 1
        # Each round sorts all the rows once, and writing them takes about twice as long.
        stage = 1 / (rounds + 2)
        groups = [_Group(self._first_runs(stage), range(count))]
        for left in range(rounds, 0, -1):
            groups = self._cut(groups, left)
            if left > 1:
                groups = self._regrouped(groups, stage * (rounds - left + 2))
        if self._limit is None:
            return groups
        starts = accumulate((sum(run.rows for run in group.blocks) for group in groups), initial=0)
        return [group for group, start in zip(groups, starts, strict=False) if start < self._limit]

    def _regrouped(self, groups: list[_Group], until: float) -> list[_Group]:
        lots = deque[list[_Run]]()
        ends = [0]
        for group in groups:
            lots += _lots(group.blocks, [run.rows for run in group.blocks], self._part_rows)
            group.blocks.clear()
            ends.append(len(lots))
        runs = self._merged(lots, until)
        return [
            _Group(runs[start:stop], group.parts) for group, (start, stop) in zip(groups, pairwise(ends), strict=True)
        ]

    def _cut(self, groups: list[_Group], rounds_left: int) -> list[_Group]:
        ranges = [_divided(group.parts, rounds_left) for group in groups]
        is_cut = [
            len(some) > 1 and any(run.rows for run in group.blocks) for group, some in zip(groups, ranges, strict=True)
        ]
        wanted = [(group, some) for group, some, is_so in zip(groups, ranges, is_cut, strict=True) if is_so]
        searches = (search for group, some in wanted for search in self._searches(group, some))
        cuts = iter(self._session.results(searches, sum(len(group.blocks) for group, _ in wanted)))
        smaller = []
        for group, some, is_so in zip(groups, ranges, is_cut, strict=True):
            smaller += self._pieces(group, some, cuts) if is_so else [_Group([*group.blocks], own) for own in some]
            group.blocks.clear()  # Dask frees a run once its pieces are made
        return smaller

    def _searches(self, group: _Group, ranges: list[range]) -> Iterator[Future]:
        session, options, runs = self._session, self._merge_options, group.blocks
        spacing = max(1, sum(run.rows for run in runs) // (_SAMPLES * len(runs) * len(ranges)))
        samples = session.submit_each(tasks.sample, "sample", [(options, spacing, run.block) for run in runs])
        shares = [(own.start - group.parts.start) / len(group.parts) for own in ranges[1:]]
        splitters = session.submit(tasks.choose_splitters, options, shares, *samples)
        for number, run in enumerate(runs):
            yield session.submit(tasks.find_cuts, options, spacing, number, run.block, splitters)

    def _pieces(self, group: _Group, ranges: list[range], cuts: Iterator[list[int]]) -> list[_Group]:
        smaller = [_Group([], own) for own in ranges]
        for run in group.blocks:
            # An empty range still needs a block, for its types.
            spans = [
                (other, start, stop)
                for other, (start, stop) in zip(smaller, pairwise([0, *next(cuts), run.rows]), strict=True)
                if start < stop or (run is group.blocks[-1] and not other.blocks)
            ]
            blocks = self._session.submit_each(tasks.piece, _PIECE, [(run.block, *span) for _, *span in spans])
            for (other, start, stop), block in zip(spans, blocks, strict=True):
                other.blocks.append(_Run(block, stop - start))
        return smaller

    def _writes(self, groups: list[_Group], target: Target[SortOptions]) -> Iterator[Future]:
        before = 0
        for number, (runs, _) in enumerate(groups):
            limit = None if self._limit is None else self._limit - before
            before += sum(run.rows for run in runs)
            options = target.options(number, limit=limit, spill=self._spills)
            written = self._session.submit(
                tasks.write_merged, options, self._layout.codec, *(run.block for run in runs)
            )
            runs.clear()
            yield written


def _divided(parts: range, rounds_left: int) -> list[range]:
    ways = min(len(parts), ceil(len(parts) ** (1 / rounds_left)))
    return [parts[len(parts) * at // ways : len(parts) * (at + 1) // ways] for at in range(ways)]


def _lots(items: Iterable[T], rows: list[int], most: int) -> Iterator[list[T]]:
    """Consecutive items, with at most so many rows together, or else one alone."""
    lot, total = list[T](), 0
    for item, own in zip(items, rows, strict=True):
        if total and own and total + own > most:
            yield lot
            lot, total = [], 0
        lot.append(item)
        total += own
    yield lot
