from mmap import mmap

import numpy as np

from gpu.arithmetic import arithmetic
from gpu.backend import Run
from gpu.cpu.columns import Array, chunks, inputs, outputs, pick
from gpu.errors import Overflow
from gpu.tasks import Operation, Scan

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_NOT_A_TIME = -(2**63)


def scan(task: Scan, run: Run, arena: mmap) -> None:
    columns, results = inputs(task, run, arena), outputs(task, run, arena)
    scanner = _Scanner(task)
    direction = slice(None, None, -1 if task.reverse else 1)
    is_time = columns[0].dtype.kind in "mM"
    out = results[0].view(np.int64) if is_time else results[0]
    for part in chunks(task.count, run, task.reverse):
        items = pick(columns[0], part)[direction]
        present: slice | Array = slice(None)
        if is_time:
            present = ~np.isnat(items)
            items = items.astype(np.int64)
            out[part] = _NOT_A_TIME
        elif task.nullable:
            results[1][part] = columns[1][part]
            present = ~columns[1][part][direction]
            out[part] = 0
        try:
            scanner.advance(items, present, out[part][direction])
        except Overflow as error:
            index = np.arange(part.start, part.stop)[direction][present][error.index]
            raise Overflow(int(index)) from None


class _Scanner:
    """Carries a running total from chunk to chunk."""

    def __init__(self, task: Scan) -> None:
        self._task = task
        self._numbers = numbers = arithmetic(task)
        self._total = np.array([numbers.start], numbers.word)
        self._total_overflowed = False
        self._started = False

    def advance(self, items: Array, present: slice | Array, out: Array) -> None:
        items = items[present]
        if not items.size:
            return
        numbers, task = self._numbers, self._task
        if items.dtype.kind == "b":
            items = items.view(np.uint8) != 0
        totals = _accumulate(task.op, np.concatenate([self._total, items.astype(numbers.word)]))
        shown = slice(None, -1) if task.exclusive else slice(1, None)
        shows_empty = task.exclusive and not self._started
        if numbers.word.kind != "f" and not task.wrap:
            bad = (totals < numbers.lowest) | (totals > numbers.highest)
            bad[0] = self._total_overflowed
            bad[1:] |= _wrapped(task.op, totals, items)
            if bad[shown].any():
                raise Overflow(int(bad[shown].argmax()))
            self._total_overflowed = bool(bad[-1])
        results = totals[shown].astype(out.dtype)
        if shows_empty:
            results[0] = numbers.empty
        out[present] = results
        self._total, self._started = totals[-1:].copy(), True


def _accumulate(op: Operation, words: Array) -> Array:
    totals: Array = _UFUNCS[op].accumulate(words)
    if op in ("min", "max") and words.dtype.kind == "f":
        # Which zero NumPy keeps depends on the processor. Here -0.0 is the smaller.
        winner = np.float64(-0.0 if op == "min" else 0.0)
        seen = np.logical_or.accumulate(words.view(np.uint64) == winner.view(np.uint64))
        totals[seen & (totals == 0)] = winner
    return totals


def _wrapped(op: Operation, totals: Array, items: Array) -> Array:
    """Marks steps that left 64 bits: their result is a multiple of 2^64 from the true one."""
    if op in ("min", "max"):
        return np.zeros(items.size, bool)
    rough = totals.astype(np.float64)
    expected = _UFUNCS[op](rough[:-1], items.astype(np.float64))
    wrapped: Array = np.abs(expected - rough[1:]) > 2.0**63
    return wrapped
