from typing import NamedTuple

import numpy as np

from gpu.arithmetic import arithmetic
from gpu.bfloat16 import rounded, values_of
from gpu.cpu.columns import Array, batches, chunks, equal_rows, inputs, outputs, pick, put
from gpu.errors import Overflow
from gpu.run import Run
from gpu.storage import Storage
from gpu.tasks import INDEX, Carry, Scan, ScanOp

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_NOT_A_TIME = -(2**63)


class _Carry(NamedTuple):
    """What a row's next chunk needs of those before it."""

    total: Array | int | float
    overflowed: Array | bool = False
    has_items: Array | bool = False


def scan(task: Scan, run: Run, storage: Storage) -> None:
    with outputs(task, run, storage) as results:
        _scan(task, run, storage, results)


def _scan(task: Scan, run: Run, storage: Storage, results: list[Array]) -> None:
    columns = inputs(task, run, storage)
    scanner = _Scanner(run.relay.resume(task) if run.relay else task, columns, results)
    carry = scanner.fresh
    for batch in batches(task, run, storage, task.reverse):
        if batch.lengths.size > 1:
            scanner.scan(slice(batch.start, batch.stop), batch.lengths, scanner.fresh)
            continue
        carry = scanner.fresh
        for part in chunks(batch.start, batch.stop, run, task.reverse):
            carry = scanner.scan(part, None, carry)
    if run.relay:
        total = int(np.asarray(carry.total).view(np.uint64)[0]) if np.any(carry.has_items) else None
        run.relay.hand_on(Carry(total, bool(np.any(carry.overflowed))))


class _Scanner:
    def __init__(self, task: Scan, columns: list[Array], results: list[Array]) -> None:
        self._task = task
        self._numbers = arithmetic(task)
        self._columns = columns
        self._results = results
        self._is_time = columns[0].dtype.kind in "mM"
        self._out = results[0].view(np.int64) if self._is_time else results[0]
        self._empty = self._numbers.empty_as(INDEX if self._is_time else task.out_dtype)
        self._checks = self._numbers.word.kind != "f" and not task.wrap
        self.fresh = _Carry(self._numbers.start, task.overflowed, task.initial is not None)

    def scan(self, part: slice, lengths: Array | None, carry: _Carry) -> _Carry:
        """Several whole rows of these lengths, or else a piece of one row."""
        task, direction = self._task, slice(None, None, -1 if self._task.reverse else 1)
        items, nulls = self._read(part)
        items, nulls = items[direction], nulls[direction]
        results, bad = np.empty(items.size, self._out.dtype), np.empty(items.size, bool)
        for rows in [np.newaxis] if lengths is None else equal_rows(lengths[direction]):
            results[rows], bad[rows], after = self._scan_lines(items[rows], nulls[rows], carry)
        if bad.any():
            raise Overflow(task.index_of(range(part.start, part.stop)[direction][int(bad.argmax())]))
        results[nulls] = _NOT_A_TIME if self._is_time else 0
        put(self._out, part, results[direction])
        if task.nullable:
            put(self._results[1], part, nulls[direction])
        return after

    def _read(self, part: slice) -> tuple[Array, Array]:
        items = values_of(pick(self._columns[0], part), self._task.columns[0])
        if self._is_time:
            return items.astype(np.int64), np.isnat(items)
        nulls = pick(self._columns[1], part) if self._task.nullable else np.zeros(items.size, bool)
        return items.view(np.uint8) != 0 if items.dtype.kind == "b" else items, nulls

    def _scan_lines(self, items: Array, nulls: Array, carry: _Carry) -> tuple[Array, Array, _Carry]:
        """Column 0 of the running arrays is what came before the first item."""
        numbers, task = self._numbers, self._task
        shape = (items.shape[0], items.shape[1] + 1)
        words, bad, has_items = np.empty(shape, numbers.word), np.zeros(shape, bool), np.empty(shape, bool)
        words[:, 0], bad[:, 0], has_items[:, 0] = carry
        words[:, 1:], has_items[:, 1:] = items, ~nulls
        words[:, 1:][nulls] = numbers.neutral
        totals = _accumulate(task.op, words)
        has_items = np.logical_or.accumulate(has_items, axis=1)
        if self._checks:
            bad[:, 1:] = ~nulls & (
                (totals[:, 1:] < numbers.lowest) | (totals[:, 1:] > numbers.highest) | _wrapped(task.op, totals, items)
            )
            if bad.any():
                bad = np.logical_or.accumulate(bad, axis=1)
        shown = slice(None, -1) if task.exclusive else slice(1, None)
        results = rounded(totals[:, shown], INDEX if self._is_time else task.out_dtype)
        if task.exclusive and task.initial is None:
            results = np.where(has_items[:, :-1], results, self._empty)
        return results, bad[:, shown] & ~nulls, _Carry(totals[:, -1].copy(), bad[:, -1], has_items[:, -1])


def _accumulate(op: ScanOp, words: Array) -> Array:
    totals: Array = _UFUNCS[op].accumulate(words, axis=1)
    if op in ("min", "max") and words.dtype.kind == "f":
        # Which zero NumPy keeps depends on the processor. Here -0.0 is the smaller.
        winner = np.float64(-0.0 if op == "min" else 0.0)
        seen = np.logical_or.accumulate(words.view(np.uint64) == winner.view(np.uint64), axis=1)
        totals[seen & (totals == 0)] = winner
    return totals


def _wrapped(op: ScanOp, totals: Array, items: Array) -> Array:
    """Marks steps that left 64 bits: their result is a multiple of 2^64 from the true one."""
    if op in ("min", "max"):
        return np.zeros(items.shape, bool)
    rough = totals.astype(np.float64)
    expected = _UFUNCS[op](rough[:, :-1], items.astype(np.float64))
    wrapped: Array = np.abs(expected - rough[:, 1:]) > 2.0**63
    return wrapped
