"""Takes in all of a source that a helper must read: a large body with spill, or anything compressed."""

from contextlib import ExitStack

from service.engine.compressing import expanded
from service.engine.reservation import Resources
from service.engine.table_memory import is_spooled
from service.formats.compression import Compression
from service.memory.arena import Arena
from service.memory.content import Content, OnDisk
from service.storage.sources import SPOOLED_BYTES, ContentSource, Source, spool
from service.workers.helper_protocol import Packed

# What decoding is taken to need for each byte, up to a share of the budget. A job that needs more starts again.
_GROWTH, _EXPECTED_SHARE = 3, 4
_EXPANSION = 8  # of compressed data


async def await_turn(arena: Arena, source: Source, is_compressed: bool = False) -> None:
    """Before a body is read for a helper, so that bodies leave room for the work on them."""
    size = arena.limit // _EXPECTED_SHARE if source.size is None else source.size
    await expect_input(arena, size, 0 if isinstance(source, ContentSource) else source.size or 0, is_compressed)


async def expect_input(arena: Arena, size: int, unread: int, is_compressed: bool) -> None:
    more = (1 + _GROWTH) * _EXPANSION * size if is_compressed else _GROWTH * size
    await arena.expect(unread, min(more, arena.limit // _EXPECTED_SHARE))


async def spooled_if_large(resources: Resources, body: Source, held: ExitStack) -> OnDisk | None:
    """For a job that may spill."""
    arena = resources.arena
    if not body.size or not is_spooled(body.size, arena.limit):
        return None
    file = held.enter_context(await resources.scratch.file(body.size))
    with (await arena.lease(min(SPOOLED_BYTES, arena.limit // 16 + 1)))[0] as room:
        await spool(body, file, room)
    await file.settle(file.size)
    return file


async def expand_source(resources: Resources, source: Source, compression: Compression, spills: bool) -> Content:
    """The caller releases it. A body's compressed bytes are let go by then."""
    with ExitStack() as held:
        is_body = not isinstance(source, ContentSource)
        file = await spooled_if_large(resources, source, held) if spills and is_body else None
        if not file:
            await await_turn(resources.arena, source, is_compressed=True)
        if isinstance(source, ContentSource):
            data = source.rest()[0]
        else:
            data = file or held.enter_context(await source.read_rest(resources.arena))
        return (await expanded(resources, data, [Packed(0, data.size, compression, "The data")], spills))[0]
