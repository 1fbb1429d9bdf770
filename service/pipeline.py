"""One job from end to end: admit, receive, queue, encode, deliver."""

import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from service.admission import Admitted
from service.body import Body, headers_of
from service.computation import compute
from service.content import Content, InMemory, OnDisk
from service.endpoints import Endpoints
from service.errors import Problem
from service.formats import codec, helper
from service.formats.media import Format
from service.formats.schema import Schema, array_schema
from service.holding import in_thread
from service.options import Options, SortOptions
from service.runtime import Runtime
from service.storage.disk import write_all
from service.table_job import TableJob
from service.table_request import TableRequest, text_options
from service.tables.messages import Question


class _Answer(NamedTuple):
    content: Content
    format: Format
    layout: Schema
    algorithm: str


class _Clock:
    def __init__(self) -> None:
        self._since = time.perf_counter()
        self.seconds: dict[str, float] = {}

    def lap(self, stage: str, within: dict[str, float] | None = None) -> None:
        """The worker's stages `within` it are listed by themselves."""
        now, within = time.perf_counter(), within or {}
        self.seconds[stage] = max(0.0, now - self._since - sum(within.values()))
        self.seconds |= within
        self._since = now


async def run_request(runtime: Runtime, request: Request, options: Options) -> Response:
    if "respond-async" in headers_of(request).get("prefer", ""):
        raise Problem("invalid_option", "Jobs are answered in the same request. Leave out Prefer: respond-async.")
    runtime.check_accepting()
    clock = _Clock()
    with Body(request, runtime.settings) as body, runtime.queue.place(), ExitStack() as held:
        endpoints = Endpoints(runtime, request, options, held)
        async with body.supervised():
            await endpoints.check_target()
            job = await (await endpoints.intake(body)).admit()
            clock.lap("receive")
            if isinstance(job, Admitted):
                answer = await _run_array(runtime, endpoints, job, held, clock)
            else:
                answer = await _run_table(runtime, endpoints, job, held, clock)
        headers = {
            "sortyard-device": runtime.budgets.device.kind,
            "sortyard-algorithm": answer.algorithm or ("radix" if isinstance(options, SortOptions) else "scan"),
            "server-timing": ", ".join([f"{stage};dur={spent * 1000:.3f}" for stage, spent in clock.seconds.items()]),
        }
        return await endpoints.deliver(answer.content, answer.format, answer.layout, headers)


async def _run_array(runtime: Runtime, endpoints: Endpoints, job: Admitted, held: ExitStack, clock: _Clock) -> _Answer:
    work = job.work
    placement, stages = await compute(runtime, endpoints.admission, job)
    clock.lap("queue", stages)
    endpoints.admission.release_workspace()
    content = await _encode(runtime, job)
    held.callback(content.release)
    clock.lap("encode")
    if work.table_format is None:
        return _Answer(content, work.format, work.answer, placement.algorithm)
    conversion = TableRequest(
        content, work.format, work.table_format, Question(), text_options(work.options), work.spill
    )
    return (await _run_table(runtime, endpoints, conversion, held, clock))._replace(algorithm=placement.algorithm)


async def _run_table(
    runtime: Runtime, endpoints: Endpoints, request: TableRequest, held: ExitStack, clock: _Clock
) -> _Answer:
    job = TableJob(runtime, request, held)
    content, format, rows, raw_dtype = await job.run(await endpoints.out_file())
    clock.lap("table", job.seconds)
    return _Answer(content, format, array_schema(raw_dtype or "|u1", (rows,)), job.algorithm)


async def _encode(runtime: Runtime, job: Admitted) -> Content:
    work, result = job.work, job.result
    if isinstance(result, OnDisk):
        await in_thread(partial(write_all, result.descriptor, memoryview(work.header), 0), result)
        return result.retain()
    if work.format not in codec.ENCODED_FORMATS:
        start = work.header_room - len(work.header)
        result.view[start : work.header_room] = work.header
        return InMemory(result, start)
    held = [job.data] if isinstance(job.data, InMemory) else []  # data in a file has no words or boundaries
    base = held[0].offset + job.data_start if held else 0
    inherited = tuple(place.words for place in work.data.places(base)), work.data.boundaries_at(base)
    encoding = codec.Encoding(
        work.format, work.answer, result.offset + work.header_room, *inherited, job.encoded.offset
    )
    if work.helper_bytes:
        async with runtime.helpers.borrow(*held, result, job.encoded) as encoder:
            request = helper.Encode(encoding, await encoder.allow(work.helper_bytes))
            size = (await encoder.ask(request)).size
    else:
        size = codec.encode(encoding, runtime.arena.view)
    runtime.arena.shrink(job.encoded, size)
    return InMemory(job.encoded)
