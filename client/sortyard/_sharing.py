"""Decides which arrays go through shared memory, and fills the caller's own array with an answer."""

from collections.abc import Mapping
from operator import index
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sortyard import _arrays, _query
from sortyard._bulk import MIB
from sortyard._errors import OutOfMemory
from sortyard._operations import RANK, SCAN, SEARCH, SORT, Operation
from sortyard._procedures import run_job, send
from sortyard._segments import Segments
from sortyard._shared_call import SharedCall
from sortyard._steps import BulkTransfer, LocalWork, OwnSegments, Procedure
from sortyard._types import Dataset
from sortyard._wire import Answer

_LEAST_SHARED_BYTES = MIB  # less goes through the socket as fast
_NEED_A_BODY = ("store", "out_path", "dtype", "shape", "compression", "cluster")
_SHORTEN = ("limit", "slice")


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> Procedure[NDArray[Any]]:
    lengths = tuple(map(index, _query.several(shape)))
    kind = _arrays.dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if kind.hasobject or min(lengths, default=0) < 0:
        raise ValueError("an array to share holds no objects, and has no negative length")
    if (segments := (yield OwnSegments())) is None:
        return np.empty(lengths, kind)
    array: Any = yield from send(LocalWork(lambda: segments.empty(lengths, kind), slow=True))
    return np.asarray(array)


def run_sharing(
    operation: Operation, data: Any, options: Mapping[str, Any], out: NDArray[Any] | None
) -> Procedure[Answer]:
    """As `run_job`, but through shared memory where the server offers that and it pays."""
    is_large = _is_plain(data) and data.nbytes >= _LEAST_SHARED_BYTES
    has_room = out is not None and _is_plain(out) and out.nbytes >= _LEAST_SHARED_BYTES
    is_raw = options.get("format") in (None, "raw") and not any(options.get(name) for name in _NEED_A_BODY)
    segments: Segments | None = None
    if is_raw and (is_large or (has_room and isinstance(data, Dataset))):
        segments = yield OwnSegments()
    if segments is None:
        return (yield from run_job(operation, data, options, None))
    source = {"dtype": data.dtype, "shape": data.shape} if is_large else {"dataset": data.id}
    query = _query.query({**options, **source, "format": None if options.get("output") == "check" else "raw"})
    items, room = _bytes_of(data) if is_large else None, _bytes_of(out) if has_room else None
    size = room.size if room is not None else _answer_bytes(operation, data, options)
    path = f"/v1/{operation.name}"
    try:
        step = BulkTransfer(lambda transfer: SharedCall(transfer, segments, path, query).run(items, room, size))
        if answer := (yield from send(step)):
            return answer
    except OutOfMemory:  # without its segments, the job needs less
        pass
    return (yield from run_job(operation, data, options, None))


def _is_plain(data: Any) -> bool:
    if type(data) is not np.ndarray or not (data.ndim and data.flags.c_contiguous and data.dtype.isnative):
        return False
    return data.dtype.kind in "biufmM" or _arrays.is_bfloat16(data.dtype)


def _bytes_of(array: Any) -> NDArray[np.uint8]:
    items: NDArray[np.uint8] = array.reshape(-1).view(np.uint8)
    return items


def _answer_bytes(operation: Operation, data: NDArray[Any], options: Mapping[str, Any]) -> int:
    """0 unless there is a result for each item. An answer that does not fit comes through the socket."""
    output, width = options.get("output", "values"), data.itemsize
    if any(options.get(name) is not None for name in _SHORTEN):
        return 0
    if operation is SORT:
        return data.size * {"values": width, "indices": 8, "both": width + 8}.get(output, 0)
    if operation is SCAN and output == "values":
        op = options.get("op", "sum")
        widens = op == "count" or (op in ("sum", "prod") and data.dtype.kind in "biu")
        return data.size * (8 if widens or options.get("out_dtype") is not None else width)
    return data.size * 8 if operation in (RANK, SEARCH) else 0


def filled(out: NDArray[Any], result: Any) -> NDArray[Any]:
    if not isinstance(result, np.ndarray):
        raise TypeError("out takes an answer that is one array")
    if (result.shape, _arrays.name_of(result.dtype)) != (out.shape, _arrays.name_of(out.dtype)):
        raise ValueError(f"the answer is {result.dtype} of shape {result.shape}, and out is {out.dtype} of {out.shape}")
    if result.ctypes.data != out.ctypes.data:
        np.copyto(out, result)
    return out
