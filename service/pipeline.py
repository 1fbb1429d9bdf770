"""One job from end to end: admit, receive, queue, encode, deliver."""

import time
from contextlib import ExitStack

from starlette.requests import Request
from starlette.responses import Response

from gpu import messages as m
from gpu.planning import algorithm
from service.body import Body, headers_of
from service.content import InMemory
from service.endpoints import Endpoints
from service.errors import Problem
from service.formats import codec, helper, npy
from service.formats.schema import type_name
from service.intake import Admitted
from service.options import Options
from service.runtime import Runtime
from service.work import HEADER_ROOM, Work


async def run_request(runtime: Runtime, request: Request, options: Options) -> Response:
    if "respond-async" in headers_of(request).get("prefer", ""):
        raise Problem("invalid_option", "Jobs are answered in the same request. Leave out Prefer: respond-async.")
    runtime.check_accepting()
    started = time.perf_counter()
    with Body(request, runtime.settings) as body, runtime.queue.place(), ExitStack() as held:
        endpoints = Endpoints(runtime, request, options)
        async with body.supervised():
            await endpoints.check_target()
            job = await (await endpoints.intake(body, held)).admit()
            admitted = time.perf_counter()
            stages = await _compute(runtime, job)
            computed = time.perf_counter()
            answer = held.enter_context(await _encode(runtime, job))
        seconds = {
            "receive": admitted - started,
            "queue": max(0.0, computed - admitted - sum(stages.values())),
            **stages,
            "encode": time.perf_counter() - computed,
        }
        return await endpoints.deliver(job.work, answer, _headers(runtime, job.work, seconds))


async def _compute(runtime: Runtime, job: Admitted) -> dict[str, float]:
    work, budgets = job.work, runtime.budgets
    target = job.result.offset + HEADER_ROOM
    outcome = await runtime.queue.run(work.task, job.data.offset, target, budgets.device_bytes, job.data, job.result)
    failure = outcome.failure
    if isinstance(failure, m.Exhausted):
        raise budgets.shortage(work, failure.resource, failure.required, failure.available)
    if isinstance(failure, m.Overflowed):
        name = type_name(work.task.results[0])
        detail = f"The result at index {failure.index} does not fit {name}. Use out_dtype=float64 or overflow=wrap."
        raise Problem("overflow", detail, index=failure.index)
    assert failure is None, "only a job that nobody waits for is abandoned"
    return outcome.seconds


async def _encode(runtime: Runtime, job: Admitted) -> InMemory:
    work, result = job.work, job.result
    if work.format not in codec.ENCODED_FORMATS:
        header = npy.write_header(work.answer.columns[0].dtype, work.answer.shape) if work.format == "npy" else b""
        result.view[HEADER_ROOM - len(header) : HEADER_ROOM] = header
        return InMemory(result, HEADER_ROOM - len(header))
    words = tuple(place.words for place in work.data.places(job.data.offset))
    inherited = words, work.data.boundaries_at(job.data.offset)
    encoding = codec.Encoding(work.format, work.answer, result.offset + HEADER_ROOM, *inherited, job.encoded.offset)
    if work.helper_bytes:
        async with runtime.helpers.borrow() as encoder:
            request = helper.Encode(encoding, await encoder.allow(work.helper_bytes))
            size = (await encoder.ask(request, job.data, result, job.encoded)).size
    else:
        size = codec.encode(encoding, runtime.arena.view)
    runtime.arena.shrink(job.encoded, size)
    return InMemory(job.encoded)


def _headers(runtime: Runtime, work: Work, seconds: dict[str, float]) -> dict[str, str]:
    return {
        "sortyard-device": runtime.budgets.device.kind,
        "sortyard-algorithm": algorithm(work.task),
        "server-timing": ", ".join([f"{stage};dur={spent * 1000:.3f}" for stage, spent in seconds.items()]),
    }
