"""Finds the first item that is out of order, and the places of needles among sorted items."""

import numpy as np

from gpu.bfloat16 import BFLOAT16, values_of
from gpu.cpu.columns import Array, chunks, read, write
from gpu.cpu.runs import row_starts
from gpu.errors import Refused
from gpu.ordering import key_order
from gpu.run import Run
from gpu.storage import Storage
from gpu.tasks import INDEX, FindDisorder, Search, bits_of

_LAST = 2**63 - 1


def find_disorder(task: FindDisorder, run: Run, storage: Storage) -> None:
    index = _first_descent(task, run, storage)
    if task.refuses and index >= 0:
        raise Refused("not sorted", index)
    write(storage, run.targets[0], 0, np.array([index], INDEX))


def _first_descent(task: FindDisorder, run: Run, storage: Storage) -> int:
    for part in chunks(task.stride, task.count, run):
        descends = np.zeros(part.stop - part.start, bool)
        for key in reversed(task.keys):
            dtype, source = task.columns[key.column], run.sources[key.column]
            own, previous = (
                key_order(dtype, key).encode(read(storage, source, bits_of(np.dtype(dtype)).str, where))
                for where in (part, slice(part.start - task.stride, part.stop - task.stride))
            )
            descends = (own < previous) | (descends & (own == previous))
        items = part.start + np.flatnonzero(descends)
        along = items // task.stride
        if (items := items[row_starts(task, run, storage, along) != along]).size:
            return int(items[0])
    return -1


def search(task: Search, run: Run, storage: Storage) -> None:
    items = storage.view(run.sources[1], *task.sorted)
    # NumPy's own order is ours then. It would copy items that are not native or not aligned.
    is_plain = task.needles.dtype == task.sorted.dtype != BFLOAT16 and not task.descending
    is_plain = is_plain and items.dtype.isnative and items.flags.aligned and items.dtype.kind != "b"
    for part in chunks(0, task.needles.length, run):
        needles = read(storage, run.sources[0], task.needles.dtype, part)
        found = (
            items.searchsorted(needles, "right" if task.right else "left")
            if is_plain
            else _bisect(task, items, needles)
        )
        write(storage, run.targets[0], part.start, found)


def _bisect(task: Search, items: Array, needles: Array) -> Array:
    major, minor = _places(values_of(needles, task.needles.dtype), task.divisors[0], task.descending)
    found = np.zeros(needles.size, np.int64)
    for bit in reversed(range(items.size.bit_length())):
        tried = np.minimum(found + (1 << bit), items.size)
        own_major, own_minor = _places(
            values_of(items[tried - 1], task.sorted.dtype), task.divisors[1], task.descending
        )
        tie_passes = own_minor <= minor if task.right else own_minor < minor
        found = np.where((own_major < major) | ((own_major == major) & tie_passes), tried, found)
    return found


def _places(items: Array, divisor: int, descending: bool) -> tuple[Array, Array]:
    """Pairs of int64 that order items of any types exactly.

    A number is its nearest float64 and what that misses it by. A time is its whole coarser units and the remainder.
    """
    items, sign = items.astype(items.dtype.newbyteorder("="), copy=False), -1 if descending else 1
    if items.dtype.kind in "mM":
        major, minor = (np.where(np.isnat(items), _LAST, sign * x) for x in np.divmod(items.view(np.int64), divisor))
        return major, minor
    numbers = items.astype(np.float64)
    bits, minor = numbers.view(np.int64), np.zeros(items.size, np.int64)
    major = np.where(np.isnan(numbers), _LAST, np.where(bits < 0, -(bits & _LAST), bits))
    if items.itemsize == 8 and items.dtype.kind != "f":
        minor = ((items >> 32 << 32) - numbers + (items & 0xFFFFFFFF)).astype(np.int64)
    return sign * major, sign * minor
