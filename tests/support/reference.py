"""The contract's answers, worked out the slow and plain way. Imports nothing of the product."""

import math
import operator

import numpy as np


def is_null(x):
    return np.isnat(x) if x.dtype.kind in "mM" else np.zeros(x.shape, bool)


def argsort(x, order="asc", nulls="last", key=None, bits=None):
    x = x.astype(x.dtype.newbyteorder("="))
    missing = is_null(x)
    present = np.flatnonzero(~missing)
    with np.errstate(invalid="ignore"):
        values = x[present].astype("f8") if x.dtype.kind == "f" else x[present]
    if key == "abs":
        values = np.abs(values.astype("i8")).view("u8") if x.dtype.kind in "im" else np.abs(values)
    if bits:
        low, high = map(int, bits.split(":"))
        values = values.astype("u8") << np.uint64(64 - high) >> np.uint64(64 - high + low)
    if order == "asc":
        ranked = present[np.argsort(values, kind="stable")]
    else:
        ranked = present[len(values) - 1 - np.argsort(values[::-1], kind="stable")[::-1]]
    parts = [ranked, np.flatnonzero(missing)]
    return np.concatenate(parts if nulls == "last" else parts[::-1])


class Overflow(Exception):
    def __init__(self, index):
        self.index = index


def _extreme(pick):
    def combine(a, b):
        return math.nan if a != a or b != b else pick(a, b, key=lambda v: (v, math.copysign(1, v)))

    return combine


OPERATIONS = {"sum": operator.add, "prod": operator.mul, "min": _extreme(min), "max": _extreme(max)}


def scan_type(dtype, op):
    if op in ("sum", "prod") and dtype.kind in "biu":
        return np.dtype("u8" if dtype.kind == "u" else "i8")
    return dtype.newbyteorder("=")


def scan(x, op="sum", exclusive=False, reverse=False, initial=None, out_dtype=None, overflow="error"):
    """With Python's exact integers, or its float64."""
    out = np.dtype(out_dtype or scan_type(x.dtype, op))
    missing = is_null(x).tolist()
    items = (x.astype("i8") if x.dtype.kind in "mM" else x).tolist()
    if out.kind == "f":
        items, low, high = [float(item) for item in items], -math.inf, math.inf
    elif out.kind in "bmM":
        low, high = (0, 1) if out.kind == "b" else (1 - 2**63, 2**63 - 1)
    else:
        low, high = int(np.iinfo(out).min), int(np.iinfo(out).max)
    identity = {"sum": 0, "prod": 1, "min": high, "max": low}[op]

    results, total = [-(2**63)] * len(items), initial
    for index in range(len(items))[:: -1 if reverse else 1]:
        if missing[index]:
            continue
        before = identity if total is None else total
        total = items[index] if total is None else OPERATIONS[op](total, items[index])
        results[index] = before if exclusive else total
        if out.kind != "f" and overflow == "wrap" and op in ("sum", "prod"):
            total %= 2**64
        elif out.kind != "f" and overflow == "error" and not low <= results[index] <= high:
            raise Overflow(index)
    if out.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(results, "f8").astype(out)
    words = np.array([result % 2**64 for result in results], "u8")
    return words.view(out) if out.kind in "mM" else words.astype(out)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.tobytes() != expected.tobytes():
        bits = f"u{got.dtype.itemsize}"
        np.testing.assert_array_equal(np.ascontiguousarray(got).view(bits), np.ascontiguousarray(expected).view(bits))


def assert_same_values(got, expected):
    """Bit for bit, but any NaN will do for another."""
    if got.dtype.kind == "f":
        got, expected = (np.where(np.isnan(x), x.dtype.type("nan"), x) for x in (got, expected))
    assert_same_bits(got, expected)
