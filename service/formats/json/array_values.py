"""From a flat list of JSON values to a typed column, never losing a digit in silence."""

import json
import re
import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu.arithmetic import integer_range
from gpu.bfloat16 import rounded
from service.core.errors import Problem, quote
from service.formats.json.rules import EXACT_IN_FLOAT, NON_FINITE
from service.formats.schema import FOLDED_BITS, Column, Folding, Vocabulary


class TypedItems(NamedTuple):
    column: Column
    values: NDArray[Any]
    nulls: NDArray[np.bool_] | None
    words: bytes


def to_column(name: str, items: list[Any], dtype: str | None, folding: Folding | None = None) -> TypedItems:
    kinds = set(map(type, items))
    if kinds & {list, dict}:
        raise _unfit(items, lambda item: isinstance(item, list | dict), "is nested where a plain value belongs")
    if dtype and dtype[1] in "mM":
        return TypedItems(Column(name, dtype), _times(items, kinds - {NoneType}, np.dtype(dtype)), None, b"")

    nulls = None
    if NoneType in kinds:
        kinds.remove(NoneType)
        nulls = np.fromiter((item is None for item in items), bool, len(items))
    if str in kinds and any(type(item) is str and item not in NON_FINITE for item in items):
        if kinds != {str} or dtype:
            raise _unfit(items, lambda item: type(item) is str and item not in NON_FINITE, "is text among numbers")
        return _text(name, items, nulls, folding)
    if bool in kinds and len(kinds) > 1 and not dtype:
        raise _unfit(items, lambda item: type(item) is bool, "is a boolean among numbers")

    if nulls is not None:
        items = [0 if item is None else item for item in items]
    values = _converted(items, kinds, dtype) if dtype else _inferred(items, kinds)
    return TypedItems(Column(name, dtype or values.dtype.str, nulls is not None), values, nulls, b"")


def _unfit(items: list[Any], is_unfit: Callable[[Any], bool], what: str, code: str = "unsupported_type") -> Problem:
    index = next(index for index, item in enumerate(items) if is_unfit(item))
    return Problem(code, f"Item {index}, {quote(items[index])}, {what}. Correct it, or send .npy.", index=index)


def _inferred(items: list[Any], kinds: set[type]) -> NDArray[Any]:
    if kinds == {bool}:
        return np.array(items, bool)
    if kinds <= {int}:
        for dtype in (np.int64, np.uint64):
            try:
                return np.fromiter(items, dtype, len(items))
            except OverflowError:
                continue
        raise _unfit(items, lambda item: not -(2**63) <= item < 2**63, "fits no 64-bit type with the other items")
    values = _floats(items)

    def is_rounded(item: Any) -> bool:
        return type(item) is int and float(item) != item

    if int in kinds and (np.abs(values) >= EXACT_IN_FLOAT).any() and any(map(is_rounded, items)):
        raise _unfit(items, is_rounded, "would be rounded among fractions")
    return values


def _floats(items: list[Any]) -> NDArray[np.float64]:
    try:
        return np.fromiter(items, np.float64, len(items))
    except OverflowError:
        raise _unfit(items, lambda item: type(item) is int and abs(item) >> 1023 > 0, "is beyond any float") from None


def _converted(items: list[Any], kinds: set[type], name: str) -> NDArray[Any]:
    if (dtype := np.dtype(name)).kind == "f":
        with np.errstate(over="ignore"):
            return rounded(_floats(items), name)

    def is_inexact(item: Any) -> bool:
        # A large number with a point or an exponent was rounded when it was read.
        return type(item) is str or (type(item) is float and not (item.is_integer() and abs(item) < EXACT_IN_FLOAT))

    if kinds - {int, bool} and any(map(is_inexact, items)):
        raise _unfit(items, is_inexact, f"is not exactly an {dtype.name}")
    low, high = integer_range(dtype)
    if items and not low <= min(items) <= max(items) <= high:
        raise _unfit(items, lambda item: not low <= item <= high, f"does not fit {dtype.name}", "overflow")
    return np.array(items, dtype)


def _times(items: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Whole numbers count units; dates may also be ISO 8601 text."""
    if str not in kinds or dtype.kind == "m":
        values = _converted([0 if item is None else item for item in items], kinds, "<i8").view(dtype)
        values[[item is None for item in items]] = "NaT"
        return values

    def parse(item: Any) -> Any:
        if item is None or item == "NaT":
            return np.datetime64("NaT", "D")
        if type(item) is not str or not re.match(r"-?[0-9]{4}$|-?[0-9]{4,}-", item):
            return None  # NumPy would take "now", and "20200101" as a year
        try:
            exact, typed = np.datetime64(item), np.array(item, dtype)[()]
            # NumPy drops digits and wraps years without a word.
            same = typed.astype(exact.dtype) == exact and typed.astype("M8[Y]") == np.datetime64(item, "Y")
        except (ValueError, OverflowError):
            return None
        return typed if same else None

    with warnings.catch_warnings(action="ignore"):  # offsets are converted to UTC, with a warning
        parsed = list(map(parse, items))
        if any(value is None for value in parsed):
            raise _unfit(items, lambda item: parse(item) is None, f"is not an ISO 8601 date that {dtype.name} holds")
    return np.array(parsed, dtype)


def _text(name: str, items: list[Any], nulls: NDArray[np.bool_] | None, folding: Folding | None) -> TypedItems:
    # Code point order is UTF-8 byte order.
    distinct = sorted(set(items) - {None})
    ranks = {word: rank for rank, word in enumerate(distinct)} | {None: 0}
    values: NDArray[Any] = np.fromiter(map(ranks.__getitem__, items), np.int32, len(items))
    lines = [json.dumps(word, ensure_ascii=False).encode(errors="backslashreplace") for word in distinct]
    total = int(
        np.bincount(values if nulls is None else values[~nulls], minlength=len(lines))
        @ np.fromiter(map(len, lines), np.int64, len(lines))
    )
    words = b"\n".join(lines)
    if folding:
        keys = [_folded(word, folding) for word in distinct]
        places = {key: place for place, key in enumerate(sorted(set(keys)))}
        values = np.array([places[key] << FOLDED_BITS[0] | rank for rank, key in enumerate(keys)], np.uint64)[values]
    return TypedItems(
        Column(name, values.dtype.str, nulls is not None, Vocabulary(len(lines), len(words), total)),
        values,
        nulls,
        words,
    )


def _folded(word: str, folding: Folding) -> str:
    """In the order of a table's keys, where each letter has one lower case, whatever stands beside it."""
    lower = word.replace("\u0130", "i").replace("\u03a3", "\u03c3").lower()
    if folding == "lower":
        return lower
    return re.sub("[0-9]+", lambda run: f"{len(digits := run[0].lstrip('0')):010}{digits}", lower)
