"""One job from end to end: admit, receive, queue, encode, deliver."""

import time
from contextlib import ExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from service.admission import Admitted
from service.body import Body, headers_of
from service.computation import compute
from service.content import Content, InMemory, OnDisk, write_all
from service.endpoints import Endpoints
from service.errors import Problem
from service.formats import codec, helper
from service.holding import in_thread
from service.options import Options
from service.runtime import Runtime


async def run_request(runtime: Runtime, request: Request, options: Options) -> Response:
    if "respond-async" in headers_of(request).get("prefer", ""):
        raise Problem("invalid_option", "Jobs are answered in the same request. Leave out Prefer: respond-async.")
    runtime.check_accepting()
    started = time.perf_counter()
    with Body(request, runtime.settings) as body, runtime.queue.place(), ExitStack() as held:
        endpoints = Endpoints(runtime, request, options, held)
        async with body.supervised():
            await endpoints.check_target()
            job = await (await endpoints.intake(body)).admit()
            admitted = time.perf_counter()
            job, stages = await compute(runtime, endpoints.admission, job)
            computed = time.perf_counter()
            endpoints.admission.release_workspace()
            answer = await _encode(runtime, job)
            held.enter_context(answer)
        seconds = {
            "receive": admitted - started,
            "queue": max(0.0, computed - admitted - sum(stages.values())),
            **stages,
            "encode": time.perf_counter() - computed,
        }
        return await endpoints.deliver(job.work, answer, _headers(runtime, job, seconds))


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
        async with runtime.helpers.borrow() as encoder:
            request = helper.Encode(encoding, await encoder.allow(work.helper_bytes))
            size = (await encoder.ask(request, *held, result, job.encoded)).size
    else:
        size = codec.encode(encoding, runtime.arena.view)
    runtime.arena.shrink(job.encoded, size)
    return InMemory(job.encoded)


def _headers(runtime: Runtime, job: Admitted, seconds: dict[str, float]) -> dict[str, str]:
    return {
        "sortyard-device": runtime.budgets.device.kind,
        "sortyard-algorithm": job.placement.algorithm,
        "server-timing": ", ".join([f"{stage};dur={spent * 1000:.3f}" for stage, spent in seconds.items()]),
    }
