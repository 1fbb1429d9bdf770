"""One job from end to end: admit, receive, queue, encode."""

import time
from contextlib import ExitStack

import numpy as np
from starlette.requests import Request

from gpu import messages as m
from gpu.planning import algorithm
from service.body import Body
from service.errors import Problem
from service.formats import codec, helper, npy
from service.formats.media import MEDIA_TYPES
from service.intake import Admitted, Intake
from service.options import Options
from service.responses import LeaseResponse, Piece
from service.runtime import Runtime
from service.work import HEADER_ROOM, Work


async def run_request(runtime: Runtime, request: Request, options: Options) -> LeaseResponse:
    body = Body(request, runtime.settings)
    runtime.check_accepting()
    started = time.perf_counter()
    with runtime.queue.place(), ExitStack() as held:
        async with body.supervised():
            job = await Intake(runtime, options, request.headers.get("accept", ""), body, held).admit()
            admitted = time.perf_counter()
            stages = await _compute(runtime, job)
            computed = time.perf_counter()
            answer = await _encode(runtime, job)
        seconds = {
            "receive": admitted - started,
            "queue": max(0.0, computed - admitted - sum(stages.values())),
            **stages,
            "encode": time.perf_counter() - computed,
        }
        return LeaseResponse(answer, _headers(runtime, job.work, seconds), runtime.settings.upload_timeout)


async def _compute(runtime: Runtime, job: Admitted) -> dict[str, float]:
    work, budgets = job.work, runtime.budgets
    target = job.result.offset + HEADER_ROOM
    outcome = await runtime.queue.run(work.task, job.data.offset, target, budgets.device_bytes, job.data, job.result)
    failure = outcome.failure
    if isinstance(failure, m.Exhausted):
        raise budgets.shortage(work, failure.resource, failure.required, failure.available)
    if isinstance(failure, m.Overflowed):
        name = np.dtype(work.task.results[0]).name
        detail = f"The result at index {failure.index} does not fit {name}. Use out_dtype=float64 or overflow=wrap."
        raise Problem("overflow", detail, index=failure.index)
    assert failure is None, "only a job that nobody waits for is abandoned"
    return outcome.seconds


async def _encode(runtime: Runtime, job: Admitted) -> Piece:
    work, result = job.work, job.result
    if work.format not in codec.ENCODED_FORMATS:
        header = npy.write_header(work.answer.columns[0].dtype, work.answer.shape) if work.format == "npy" else b""
        result.view[HEADER_ROOM - len(header) : HEADER_ROOM] = header
        return Piece(result, HEADER_ROOM - len(header), result.size)
    words = tuple(place.words for place in work.data.places(job.data.offset))
    encoding = codec.Encoding(work.format, work.answer, result.offset + HEADER_ROOM, words, job.encoded.offset)
    if not work.helper_bytes:
        return Piece(job.encoded, 0, codec.encode(encoding, runtime.arena.view))
    async with runtime.helpers.borrow() as encoder:
        request = helper.Encode(encoding, await encoder.allow(work.helper_bytes))
        return Piece(job.encoded, 0, (await encoder.ask(request, job.data, result, job.encoded)).size)


def _headers(runtime: Runtime, work: Work, seconds: dict[str, float]) -> dict[str, str]:
    headers = {
        "content-type": MEDIA_TYPES[work.format],
        "sortyard-device": runtime.budgets.device.kind,
        "sortyard-algorithm": algorithm(work.task),
        "server-timing": ", ".join(f"{stage};dur={spent * 1000:.3f}" for stage, spent in seconds.items()),
    }
    if work.format == "raw":
        headers |= work.raw_headers
    return headers
