from mmap import mmap

import numpy as np

from gpu.backend import Run
from gpu.cpu.columns import Array, chunks, inputs, outputs, pick
from gpu.cpu.footprint import sorts_in_place
from gpu.ordering import KeyOrder, key_order
from gpu.tasks import Sort, bits_of


def sort(task: Sort, run: Run, arena: mmap) -> None:
    columns, results = inputs(task, run, arena), outputs(task, run, arena)
    if sorts_in_place(task):
        _sort_numbers(columns[0], results[0], task.keys[0].descending, run)
        return
    order = None
    for key in reversed(task.keys):
        order = _refine(order, columns[key.column], key_order(task.columns[key.column], key), run)
    assert order is not None
    for part in chunks(task.count, run):
        for column, result in zip(task.returned, results, strict=False):
            result[part] = pick(columns[column], order[part])
        if task.indices:
            results[-1][part] = order[part]


def _refine(order: Array | None, column: Array, key: KeyOrder, run: Run) -> Array:
    """Sorts by one more key, which outranks those that gave `order`."""
    bits = column.view(bits_of(column.dtype))
    codes = np.empty(column.size, f"u{key.width}")
    for part in chunks(column.size, run):
        codes[part] = key.encode(pick(bits, part if order is None else order[part]))
    refined = np.argsort(codes, kind="stable")
    if order is not None:
        for part in chunks(column.size, run):
            refined[part] = order[refined[part]]
    return refined


def _sort_numbers(column: Array, result: Array, descending: bool, run: Run) -> None:
    """NumPy's unstable sort is much faster, and only zeros and NaNs can show the difference."""
    is_float = column.dtype.kind == "f"
    negatives = positives = 0
    for part in chunks(column.size, run):
        items = pick(column, part)
        if descending:
            items = -items if is_float else ~items
        result[part] = items
        if is_float:
            negatives += int(np.count_nonzero(items < 0))
            positives += int(np.count_nonzero(items > 0))
    result.sort()
    if descending:
        for part in chunks(column.size, run):
            result[part] = -result[part] if is_float else ~result[part]
    if is_float and negatives + positives < column.size:
        _restore_ties(column, result, negatives, descending, run)


def _restore_ties(column: Array, result: Array, next_zero: int, nans_first: bool, run: Run) -> None:
    nans = sum(int(np.count_nonzero(np.isnan(result[part]))) for part in chunks(column.size, run))
    next_nan = column.size - nans
    if nans_first and nans:
        for part in chunks(next_nan, run, reverse=True):
            result[part.start + nans : part.stop + nans] = result[part]
        next_nan, next_zero = 0, next_zero + nans
    for part in chunks(column.size, run):
        items = pick(column, part)
        zeros, not_numbers = items[items == 0], items[np.isnan(items)]
        result[next_zero : next_zero + zeros.size] = zeros
        result[next_nan : next_nan + not_numbers.size] = not_numbers
        next_zero += zeros.size
        next_nan += not_numbers.size
