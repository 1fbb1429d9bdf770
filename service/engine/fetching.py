"""Brings the parts of an input into one content: in the arena or, with spill, a scratch file."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate

from gpu.memory.units import MIB
from service.core.errors import Problem, out_of_memory, quote
from service.engine.compressing import expanded
from service.engine.receiving import expect_input
from service.engine.reservation import Resources
from service.engine.table_memory import is_spooled
from service.formats import compression
from service.memory.arena import pages
from service.memory.content import Content, InMemory, OnDisk
from service.memory.files import full_disk_reported, write_all
from service.memory.refcount import in_thread
from service.memory.spans import Span, aligned
from service.storage.listing import Entry
from service.storage.object_roots import is_object
from service.storage.paths import Paths
from service.workers import helper_protocol as m

_READERS = 16  # each has one file open at a time
_BYTES_PER_READER, _PARTS_PER_READER = 4 * MIB, 64
_COPIED_BYTES = MIB  # at a time, from file to file


class Fetcher:
    def __init__(self, resources: Resources, paths: Paths, spill: bool | None, held: ExitStack) -> None:
        self._resources, self._paths, self._held = resources, paths, held
        self._spills = resources.budgets.spills(spill)

    async def fetch(self, parts: Sequence[Entry]) -> tuple[Content, list[Span]]:
        """Their plain bytes, which `held` releases, and where each lies: in order, aligned, with zeros between."""
        starts = accumulate((aligned(part.size) for part in parts), initial=0)
        spans = [(start, start + part.size) for start, part in zip(starts, parts, strict=False)]
        with await self._room(parts, spans[-1][1]) as stored:
            await self._read(parts, spans, stored)
            packed = await in_thread(partial(_sniffed, parts, spans, stored), stored)
            if any(part.compression for part in packed):
                plain, spans = await expanded(self._resources, stored, packed, self._spills)
            else:
                plain = stored.retain()
        self._held.push(plain)
        return plain, spans

    async def as_it_is(self, part: Entry) -> Content:
        """One part's stored bytes, which `held` releases."""
        self._held.push(stored := await self._room([part], part.size))
        await self._read([part], [(0, part.size)], stored)
        return stored

    async def _room(self, parts: Sequence[Entry], size: int) -> Content:
        arena = self._resources.arena
        if self._spills and is_spooled(size, arena.limit):
            return await self._resources.scratch.file(size)
        if pages(size) > arena.limit:
            raise out_of_memory("host", pages(size), arena.limit, retryable=False)
        await expect_input(arena, size, size, is_compressed=compression.of_name(parts[0].path) is not None)
        with (await arena.lease(size))[0] as lease:
            return InMemory(lease)

    async def _read(self, parts: Sequence[Entry], spans: list[Span], target: Content) -> None:
        read = self._paths.objects.download if is_object(parts[0].path) else self._read_files
        await read(parts, spans, target)
        if isinstance(target, OnDisk):
            await target.settle(target.size)

    async def _read_files(self, parts: Sequence[Entry], spans: Sequence[Span], target: Content) -> None:
        """Each reader fills an equal stretch, so a large part is shared out as many small ones are."""

        def read(first: int, last: int) -> None:
            for part, (start, stop) in zip(parts, spans, strict=True):
                if first < stop and start < last:
                    with closing(self._paths.root.open(part.path)) as file, full_disk_reported():
                        _copy(file, max(0, first - start), target, max(start, first), min(stop, last))
                        if os.fstat(file.descriptor).st_mtime_ns != file.stamp[1] or file.size != part.size:
                            detail = f"{quote(part.path)} changed while it was read. Try again once it is complete."
                            raise Problem("conflict", detail)

        readers = min(_READERS, 1 + max(target.size // _BYTES_PER_READER, len(parts) // _PARTS_PER_READER))
        share = 1 + target.size // readers
        await asyncio.gather(*(in_thread(partial(read, at, at + share), target) for at in range(0, target.size, share)))


def _copy(file: OnDisk, position: int, target: Content, start: int, stop: int) -> None:
    if isinstance(target, InMemory):
        return file.fill(target.view[start:stop], position)
    buffer = memoryview(bytearray(min(_COPIED_BYTES, stop - start)))
    for at in range(start, stop, _COPIED_BYTES):
        file.fill(piece := buffer[: stop - at], position + at - start)
        write_all(target.descriptor, piece, at)


def _sniffed(parts: Sequence[Entry], spans: list[Span], stored: Content) -> list[m.Packed]:
    """It also clears the gaps, where the arena still holds an earlier job's bytes."""
    packed = []
    for part, (start, stop) in zip(parts, spans, strict=True):
        size, subject = min(stop - start, compression.MAGIC_BYTES), quote(part.path)
        if isinstance(stored, InMemory):
            head, gap = bytes(stored.view[start : start + size]), stored.view[stop : aligned(stop)]
            gap[:] = bytes(len(gap))
        else:
            head = os.pread(stored.descriptor, size, start)
        packed.append(m.Packed(start, stop, compression.of_magic(head, subject), subject))
    return packed
