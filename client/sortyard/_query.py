"""A call's keywords as a URL's query."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sortyard._arrays import name_of
from sortyard._operations import OPERATIONS
from sortyard._options import JOB_FLAGS
from sortyard._types import Dataset

Query = dict[str, str | list[str]]

REPEATABLE = {
    name
    for flags in (JOB_FLAGS, *(operation.flags for operation in OPERATIONS.values()))
    for name, flag in flags.items()
    if flag.repeats
}


def query(options: Mapping[str, Any]) -> Query:
    """None leaves an option out, but for `axis`, where it means what it does in NumPy."""
    return {
        name: _texts(name, value) if name in REPEATABLE else _text(name, value)
        for name, value in options.items()
        if value is not None or name == "axis"
    }


def several(value: Any) -> list[Any]:
    """What an option that may repeat was given."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _texts(name: str, value: Any) -> list[str]:
    if name == "types" and isinstance(value, Mapping):
        return [f"{column}:{_type_name(kind)}" for column, kind in value.items()]
    return list(map(str, several(value)))


def _type_name(kind: Any) -> str:
    if kind is str:
        return "string"
    return np.dtype(kind).name if isinstance(kind, type) else str(kind)


def _text(name: str, value: Any) -> str:
    if isinstance(value, Dataset):
        return value.id
    if name.endswith("dtype") and not isinstance(value, str):
        return name_of(value)
    if name in ("shape", "bits") and isinstance(value, tuple | list):
        return ("," if name == "shape" else ":").join(map(str, value))
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    if isinstance(value, np.floating):
        return repr(float(value))  # its own shortest form would be read back as another float64
    return str(value).lower() if value is None or isinstance(value, bool | np.bool_) else str(value)
