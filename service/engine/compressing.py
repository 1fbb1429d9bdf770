"""Has a helper expand or compress bytes, and grants it room for the result as that grows."""

from collections.abc import Callable
from functools import partial

from gpu.cores import usable_cores
from gpu.memory.units import MIB
from service.core.errors import Problem
from service.engine.reservation import Resources
from service.engine.table_memory import TableMemory
from service.formats.compression import Compression
from service.memory.content import Content, InMemory, OnDisk
from service.memory.spans import Span
from service.workers import helper_protocol as m
from service.workers.helper_pool import place_of, with_retries

_MOST_THREADS = 16
_THREAD_BYTES = 8 * MIB  # a codec's window and buffers
_WORKING_SHARE = 16  # of the budget, for all the threads


async def expanded(
    resources: Resources, data: Content, parts: list[m.Packed], spills: bool
) -> tuple[Content, list[Span]]:
    """The plain bytes, which the caller releases, and where each part lies in them."""
    try:
        return await _made(resources, data, spills, len(parts), partial(m.Expand, parts=parts))
    except Problem as problem:
        if problem.code != "out_of_memory":
            raise
        raise Problem(
            problem.code, f"The data is too large once expanded. {problem.detail}", **problem.fields
        ) from None


async def compressed(resources: Resources, data: Content, compression: Compression, spills: bool) -> Content:
    """The caller releases it."""
    job = partial(m.Compress, compression=compression)
    return (await _made(resources, data, spills, 1 + data.size // MIB, job))[0]


async def _made(
    resources: Resources, data: Content, spills: bool, tasks: int, job: Callable[..., m.Expand | m.Compress]
) -> tuple[Content, list[Span]]:
    arena, (place, files) = resources.arena, place_of(data)
    working = arena.limit // _WORKING_SHARE
    threads = max(1, min(_MOST_THREADS, usable_cores(), tasks, working // _THREAD_BYTES))
    request = job(place, threads, min(_THREAD_BYTES, working))
    # With spill, the result goes to disk about as soon as a body would.
    other_bytes = (data.size if isinstance(data, InMemory) else 0) + spills * arena.limit // 4

    async def attempt() -> tuple[Content, list[Span]]:
        with TableMemory(arena, resources.scratch, spills, other_bytes, all_on_disk=False) as memory:
            await memory.allow(threads * request.thread_bytes)
            async with resources.helpers.borrow(data.size, memory, data) as helper:
                reply = await helper.exchange(request, files)
                while not isinstance(reply, m.Made):
                    reply = await helper.exchange(*await _granted(memory, reply))
            return await memory.content(reply.region, reply.size), reply.spans

    try:
        return await with_retries(attempt)
    except Problem:
        if isinstance(data, OnDisk):
            await data.check_unchanged()
        raise


async def _granted(memory: TableMemory, ask: m.FromHelper) -> tuple[m.ToHelper, list[int]]:
    if isinstance(ask, m.Shrink):
        memory.shrink(ask.region, ask.size)
        return m.Granted(), []
    assert isinstance(ask, m.Reserve)
    try:
        region = await memory.reserve(ask.size)
    except Problem as problem:
        return m.Refused.of(problem), []
    return (m.Granted(None), [region.descriptor]) if isinstance(region, OnDisk) else (m.Granted(region.offset), [])
