"""Turns the worker's results for an array into the bytes of the answer."""

from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace
from pydantic_core import to_json

from gpu.tasks import width
from service.engine.dispatch import Computed
from service.engine.outputs import Answer
from service.engine.reservation import Reservation, Resources
from service.formats import codec
from service.formats.numpy import npy
from service.formats.schema import Schema
from service.memory.arena import Arena, Lease
from service.memory.content import InMemory, OnDisk
from service.memory.refcount import in_thread
from service.memory.segments import SegmentPart
from service.workers.helper_pool import with_retries
from service.workers.helper_protocol import Encode


async def encode(resources: Resources, job: Reservation, computed: Computed, held: ExitStack) -> Answer:
    plan, result = job.plan, job.result
    schema, header = plan.answer, plan.header
    if computed.lengths != plan.program.output_lengths:
        schema = replace(schema, shape=(computed.lengths[0],))
        header = header and npy.header_of(schema)
        if isinstance(result, Lease):
            await in_thread(partial(_close_gaps, result.view[plan.header_room :], plan.answer, schema), result)
    size = schema.count * schema.item_bytes
    if isinstance(result, SegmentPart):
        return Answer(InMemory(resources.arena.nothing), plan.format, schema, computed.algorithm, shared_bytes=size)
    if isinstance(result, OnDisk):
        assert len(header) == len(plan.header), "the items lie right behind it"
        await result.write(header, 0)
        await result.settle(len(header) + size)
        return Answer(result, plan.format, schema, computed.algorithm)
    if plan.encoded_bytes:
        content = await _encoded(resources, job, result, schema)
    else:
        start = plan.header_room - len(header)
        result.view[start : plan.header_room] = header
        content = InMemory(result, start, plan.header_room + size)
    held.push(content)
    return Answer(content, plan.format, schema, computed.algorithm)


def _close_gaps(results: memoryview, planned: Schema, found: Schema) -> None:
    """Each column was written at the start of the room for its greatest length."""
    items = np.asarray(results)
    for before, through in pairwise(accumulate(map(width, found.dtypes))):
        size = (through - before) * found.count
        items[before * found.count :][:size] = items[before * planned.count :][:size]


async def _encoded(resources: Resources, job: Reservation, result: Lease, schema: Schema) -> InMemory:
    plan = job.plan
    data = [job.data] if isinstance(job.data, InMemory) else []  # data in a file has no words or boundaries
    base = data[0].offset + job.data_start if data else 0
    inherited = tuple(place.words for place in plan.data.column_offsets(base)), plan.data.boundaries_at(base)
    encoding = codec.EncodeJob(plan.format, schema, result.offset + plan.header_room, *inherited, job.encoded.offset)

    async def in_helper() -> int:
        async with resources.helpers.borrow(result.size, *data, result, job.encoded) as encoder:
            return (await encoder.ask(Encode(encoding, await encoder.allow(plan.helper_bytes)))).size

    size = await with_retries(in_helper) if plan.helper_bytes else codec.encode(encoding, resources.arena.view)
    resources.arena.shrink(job.encoded, size)
    return InMemory(job.encoded)


async def as_verdict(arena: Arena, answer: Answer, held: ExitStack) -> Answer:
    index = int.from_bytes(await answer.content.read(0, 8), "little", signed=True)
    text = to_json({"sorted": index < 0, "index": None if index < 0 else index})
    with (await arena.lease(len(text)))[0] as lease:
        content = held.enter_context(InMemory(lease))
    content.view[:] = text
    return answer._replace(content=content, format="json")
