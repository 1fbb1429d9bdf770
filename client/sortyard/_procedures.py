"""What each call of the client does, with no input or output of its own."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from sortyard import _arrays, _inputs, _query, _retry, _wire
from sortyard._bulk import MIB, Sink
from sortyard._errors import Error, NotFound, OutOfMemory, Unavailable
from sortyard._operations import Operation, operation_named
from sortyard._output import CannotWrite, open_output
from sortyard._query import Query
from sortyard._steps import BulkTransfer, LocalWork, Pause, Procedure, Request, Step
from sortyard._types import Dataset, Plan, dataset_from, plan_from
from sortyard._wire import Answer, Payload

T = TypeVar("T")

BARE_SOCKET_FROM = MIB // 4  # httpx below this, a bare socket above
_PLAN_FROM = 16 * MIB
_PARTS_FROM = 48 * MIB  # where parallel parts repay their extra round trips
_SLOWEST_BYTES_PER_SECOND = 1e6


class _WrongReplica(Exception):
    """A dataset that was just made is not there: a balancer has sent the call to another server."""


def retried(attempt: Callable[[], Procedure[T]], kind: type[Error]) -> Procedure[T]:
    for number in count(1):
        try:
            return (yield from attempt())
        except kind as error:
            if (seconds := _retry.delay(error, number)) is None:
                raise
        yield Pause(seconds)
    raise AssertionError("unreachable")


def send(step: Step) -> Procedure[Answer]:
    def once() -> Procedure[Answer]:
        answer: Answer = yield step
        return answer

    return retried(once, Unavailable)


def _id(dataset: Dataset | str) -> str:
    return dataset.id if isinstance(dataset, Dataset) else dataset


def _path(dataset: Dataset | str) -> str:
    if not _id(dataset):
        raise ValueError("a dataset's id cannot be empty")
    return f"/v1/datasets/{quote(_id(dataset), safe='')}"


def _encoded(data: Any, options: Mapping[str, Any]) -> Procedure[Payload]:
    ready = isinstance(data, np.ndarray) and data.flags.forc
    encode = (
        partial(_inputs.read, str(Path(data).absolute()), options)
        if isinstance(data, PathLike)
        else partial(_wire.encode, data)
    )
    payload: Payload = yield LocalWork(encode, slow=not ready)
    return payload


def saved(out: str | PathLike[str], fetch: Callable[[Sink], Procedure[Answer]]) -> Procedure[Path]:
    """The answer goes to a local file, and is never held whole."""
    try:
        with open_output(str(Path(out).absolute())) as output:
            answer = yield from fetch(output)
            yield LocalWork(partial(output.publish, answer.body.data), slow=True)
    except CannotWrite as error:
        raise error.__cause__ or error from None
    return Path(out)


def decoded(answer: Answer) -> Procedure[Any]:
    return (yield LocalWork(partial(_wire.decode, answer), slow=answer.body.size >= BARE_SOCKET_FROM))


def status(probes_cluster: bool = False) -> Procedure[dict[str, Any]]:
    found: dict[str, Any] = (yield from send(Request("GET", "/v1/status"))).json()
    if probes_cluster and found.get("cluster"):  # a server of 0.1.0 would refuse the option
        found = (yield from send(Request("GET", "/v1/status", {"probe": "true"}))).json()
    return found


def datasets() -> Procedure[list[Dataset]]:
    return list(map(dataset_from, (yield from send(Request("GET", "/v1/datasets"))).json()))


def describe(dataset: Dataset | str) -> Procedure[Dataset]:
    return dataset_from((yield from send(Request("GET", _path(dataset)))).json())


def delete(dataset: Dataset | str) -> Procedure[None]:
    yield from send(Request("DELETE", _path(dataset)))


def discard(dataset: Dataset) -> Procedure[None]:
    """One try: what is left behind expires by itself."""
    with suppress(Error):
        yield Request("DELETE", _path(dataset), finishes_if_cancelled=True)


def plan(name: str, data: Any, options: Mapping[str, Any]) -> Procedure[Plan]:
    data = _arrays.as_numpy(data)
    operation = operation_named(name, "plan")
    if isinstance(data, Dataset):
        options = {"dataset": data.id, **options}
    elif isinstance(data, np.ndarray):
        options = {"dtype": data.dtype, "shape": data.shape, **options}
    elif isinstance(data, PathLike):
        if not (layout := (yield from _encoded(data, options)).layout):
            raise TypeError("can plan for a file only if it is an array in .npy, or raw with dtype: upload it first")
        options = {**layout, **options}
    elif data is not None:
        raise TypeError(f"can plan for a NumPy array or a Dataset, not {type(data).__name__}: upload it first")
    return plan_from((yield from send(Request("GET", f"/v1/{operation.name}/plan", _query.query(options)))).json())


def upload(data: Any, options: Mapping[str, Any]) -> Procedure[Dataset]:
    payload = yield from _encoded(data, options)
    return (yield from retried(partial(_upload, payload, _query.query(payload.described(options))), OutOfMemory))


def _upload(payload: Payload, query: Query) -> Procedure[Dataset]:
    if payload.size < _PARTS_FROM:
        return dataset_from((yield from post("/v1/datasets", query, payload, repeatable=False)).json())
    dataset = yield from upload_parts(payload, query)
    return (yield from describe(dataset))


def upload_parts(payload: Payload, query: Query) -> Procedure[Dataset]:
    # An upload that was opened twice only expires.
    opening = Request(
        "POST",
        "/v1/datasets",
        query | {"size": str(payload.size)},
        Payload([], payload.media_type),
        finishes_if_cancelled=True,
    )
    dataset = dataset_from((yield from send(opening)).json())
    try:
        yield BulkTransfer(lambda transfer: transfer.upload(dataset.id, payload))
    except BaseException:
        yield from discard(dataset)
        raise
    return dataset


def fetch(dataset: Dataset | str, sink: Sink | None) -> Procedure[Answer]:
    found = yield from describe(dataset)
    answer: Answer = yield BulkTransfer(lambda transfer: transfer.download(f"{_path(found)}/data", found.bytes, sink))
    return answer


def download(dataset: Dataset | str, out: str | PathLike[str] | None) -> Procedure[Any]:
    if out is not None:
        return (yield from saved(out, partial(fetch, dataset)))
    return (yield from decoded((yield from fetch(dataset, None))))


def rows(dataset: Dataset | str, options: Mapping[str, Any]) -> Procedure[Any]:
    path, query = f"{_path(dataset)}/rows", _query.query(options)
    return (yield from decoded((yield from send(BulkTransfer(lambda transfer: transfer.get(path, query))))))


def post(
    path: str,
    query: Query,
    payload: Payload,
    repeatable: bool,
    headers: Mapping[str, str] | None = None,
    sink: Sink | None = None,
) -> Procedure[Answer]:
    if payload.buffers and payload.size < BARE_SOCKET_FROM and not sink:  # a small body can have a large answer
        return send(Request("POST", path, query, payload, repeatable, headers=headers or {}))
    return send(BulkTransfer(lambda transfer: transfer.post(path, query, payload, repeatable, headers or {}, sink)))


def request_for(data: Any, options: Mapping[str, Any]) -> Procedure[tuple[Payload, Query]]:
    if isinstance(data, Dataset):
        data, options = None, {"dataset": data.id, **options}
    payload = Payload([], _wire.RAW) if data is None else (yield from _encoded(data, options))
    return payload, _query.query(payload.described(options))


def run_job(operation: Operation, data: Any, options: Mapping[str, Any], sink: Sink | None) -> Procedure[Answer]:
    payload, query = yield from request_for(data, options)
    # After a passing 507 it starts over, so that waiting clients hold none of the memory they wait for.
    return (yield from retried(partial(_try_job, operation, payload, query, sink), OutOfMemory))


def goes_in_parts(operation: Operation, payload: Payload, query: Query) -> Procedure[bool]:
    """Raises the 507 of a job that cannot fit, before anything is uploaded."""
    planned = None
    if payload.size >= _PLAN_FROM and payload.layout:
        planned = yield from plan(operation.name, None, payload.layout | query)
        if not planned.fits:
            raise (yield from _out_of_memory(operation, payload.layout | query, planned))
    # Parts are held in the server's memory, so what must go through its disk goes in one request.
    return payload.size >= _PARTS_FROM and not (planned and planned.disk_bytes)


def scratch_options(payload: Payload) -> Query:
    """If this process dies, the server forgets its scratch datasets in time."""
    return {"durable": "false", "ttl": f"{300 + payload.size / _SLOWEST_BYTES_PER_SECOND:.0f}"}


def _try_job(operation: Operation, payload: Payload, query: Query, sink: Sink | None) -> Procedure[Answer]:
    stays_on_server = query.get("store") == "true" or "out_path" in query
    if (yield from goes_in_parts(operation, payload, query)):
        try:
            return (yield from _try_job_in_parts(operation, payload, query, stays_on_server, sink))
        except _WrongReplica:
            pass
        except OutOfMemory as error:
            if error.resource != "host" or query.get("spill") != "true":
                raise
    return (yield from post(f"/v1/{operation.name}", query, payload, repeatable=not stays_on_server, sink=sink))


def _out_of_memory(operation: Operation, options: dict[str, Any], planned: Plan) -> Procedure[OutOfMemory]:
    """The 507 that the server would give after the upload."""
    limits = {name: usage["limit_bytes"] for name, usage in (yield from status())["memory"].items()}
    needs = {"device": planned.device_bytes, "host": planned.host_bytes}
    resource = next((name for name, required in needs.items() if required > limits[name]), "disk")
    required, available = needs.get(resource, planned.disk_bytes), limits.get(resource)
    spill_fits = (yield from plan(operation.name, None, options | {"spill": True})).fits
    detail = f"The job needs {required:,} bytes of " + (
        "disk space, which the server lacks."
        if available is None
        else f"{resource} memory and the server has {available:,}."
    )
    detail += f" Send at most {planned.max_items:,} items" + (", or give spill=true." if spill_fits else ".")
    fields = {"required_bytes": required, "available_bytes": available, "max_items": planned.max_items}
    return OutOfMemory(detail, 507, {"code": "out_of_memory", "resource": resource, "spill_fits": spill_fits, **fields})


def _try_job_in_parts(
    operation: Operation, payload: Payload, query: Query, stays_on_server: bool, sink: Sink | None
) -> Procedure[Answer]:
    scratch = scratch_options(payload)
    made: list[Dataset] = []
    try:
        made.append((yield from upload_parts(payload, scratch)))
        query = query | {"dataset": made[0].id}
        if stays_on_server:
            return (yield from send(Request("POST", f"/v1/{operation.name}", query, repeatable=False)))
        stored = yield from send(
            Request("POST", f"/v1/{operation.name}", query | scratch | {"store": "true"}, finishes_if_cancelled=True)
        )
        made.append(result := dataset_from(stored.json()))
        yield from discard(made.pop(0))
        answer: Answer = yield BulkTransfer(
            lambda transfer: transfer.download(f"{_path(result)}/data", result.bytes, sink)
        )
        return answer
    except NotFound as error:
        if made and made[-1].id not in error.detail:
            raise
        raise _WrongReplica from error
    finally:
        for dataset in made:
            yield from discard(dataset)
