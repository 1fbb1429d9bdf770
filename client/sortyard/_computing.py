"""A job whose answer comes back as the kind of thing that was sent."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from sortyard import _arrays, _formats, _query, _tables, _wire
from sortyard._operations import SORT, Operation, has_counts
from sortyard._procedures import decoded, run_job, saved
from sortyard._sharing import filled, run_sharing
from sortyard._steps import LocalWork, Procedure
from sortyard._types import Dataset, Restore, dataset_from
from sortyard._wire import Answer


def compute(operation: Operation, data: Any, options: Mapping[str, Any]) -> Procedure[Any]:
    """With the option `out`, the answer goes to that file or array instead."""
    options = dict(options)
    out = options.pop("out", None)
    if out is not None and (options.get("store") or options.get("out_path") is not None):
        raise TypeError("give only one of out, out_path and store")
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        data, options, _ = yield from prepared(operation, data, options)
        result = yield from decoded((yield from run_sharing(operation, data, options, out)))
        return (yield LocalWork(partial(filled, out, result), slow=True))
    if out is not None:
        options |= _formats.options_for_output(str(out), options)
        data, options = _arrays.request(data, options)[:2] if _arrays.needs_converting(data) else (data, options)
        return (yield from saved(out, partial(run_job, operation, data, options)))
    data, options, restore = yield from prepared(operation, data, options)
    return (yield from restored((yield from run_sharing(operation, data, options, None)), options, restore))


def prepared(
    operation: Operation, data: Any, options: Mapping[str, Any]
) -> Procedure[tuple[Any, Mapping[str, Any], Restore | None]]:
    """What to send, with which options, and how the answer becomes the caller's kind again."""
    stays_on_server = options.get("store") or options.get("out_path") is not None
    if _arrays.needs_converting(data):
        made: _arrays.Request = yield LocalWork(partial(_arrays.request, data, options), slow=True)
        data, options, _ = yield from prepared(operation, *made[:2])
        return data, options, None if stays_on_server else made[2]
    answers_table = options.get("format") in (None, *_formats.COLUMNAR) and options.get("output") != "check"
    if _tables.library_of(data) and answers_table and not stays_on_server:
        request: _tables.TableRequest = yield LocalWork(partial(_tables.request, operation, data, options), slow=True)
        return request
    if _is_pair(options) and not stays_on_server and isinstance(data, np.ndarray):
        options = {"format": "raw", **options}  # spares the zip file's copy and checksum
    if _query.query({"out_dtype": options.get("out_dtype")}) == {"out_dtype": "bfloat16"}:
        options = {"format": "raw", **options} if isinstance(data, np.ndarray) else options  # .npy cannot hold it
    return data, options, None


def restored(answer: Answer, options: Mapping[str, Any], restore: Restore | None) -> Procedure[Any]:
    if restore:
        return (yield LocalWork(lambda: restore(_wire.decode(answer)), slow=True))
    if answer.status == 201 and options.get("store"):
        return dataset_from(answer.json())
    result = yield from decoded(answer)
    if not (_is_pair(options) and isinstance(result, dict)) or options.get("out_path") is not None:
        return result
    if options.get("output") == "both":
        return result["values"], result["indices"]
    return tuple(result.values()) if [*result][1:] == ["counts"] else result


def _is_pair(options: Mapping[str, Any]) -> bool:
    return options.get("output") == "both" or has_counts(options)


def topk(data: Any, k: int, options: Mapping[str, Any]) -> Procedure[Any]:
    if "limit" in options:
        raise TypeError("k is the limit")
    if isinstance(data, Dataset) and (data.format in _formats.TABLES_ONLY or options.get("by") is not None):
        return _top_rows(data, {"order": "desc", **options, "limit": k})
    is_foreign = (isinstance(data, Mapping) or options.get("by") is not None) and not _tables.library_of(data)
    if is_foreign or options.get("within") is not None:
        raise TypeError(
            "topk takes an array, or the rows of a dataset or of a pyarrow, pandas or Polars table: "
            "use sort or argsort with order='desc' and limit=k"
        )
    return compute(SORT, data, {"order": "desc", **options, "limit": k, "output": "both"})


def _top_rows(table: Dataset, options: Mapping[str, Any]) -> Procedure[Any]:
    """The server gives a table's rows or their positions, so it takes two jobs. The table travels for neither."""
    rows = yield from compute(SORT, table, options)
    positions = {"output": "indices", "format": "npy", "columns": None, "compression": None, "out": None}
    return rows, (yield from compute(SORT, table, {**options, **positions}))
