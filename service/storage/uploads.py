"""Request bodies into datasets: whole, or in parts that may come in any order, and again."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from gpu.memory.units import KIB, MIB
from service.arena import Arena
from service.body import Body
from service.content import InMemory
from service.errors import Problem
from service.storage.catalogue import Record
from service.storage.dataset import Dataset
from service.storage.store import DatasetStore

# A durable dataset passes through memory this much at a time, so it may be larger than the budget.
_STAGING_BYTES = 4 * MIB
_COMPARED_BYTES = 256 * KIB


class Uploads:
    def __init__(self, store: DatasetStore, arena: Arena, body: Body) -> None:
        self._store = store
        self._arena = arena
        self._body = body

    async def open(self, record: Record, durable: bool, ttl: float | None) -> Dataset:
        async with self._store.creating(record, durable, ttl) as dataset:
            await self._store.make_room(dataset, record.bytes, self._arena)
            if not record.bytes:
                await self._store.seal(dataset)
        return dataset

    async def whole(self, record: Record, durable: bool, ttl: float | None) -> Dataset:
        store = self._store
        if not durable:
            with await self._body.read_rest(self._arena) as data:
                record.bytes = data.size
                return await store.keep(record, data, durable, ttl, self._arena)
        async with store.creating(record, durable, ttl) as dataset:
            assert dataset.upload is not None
            await store.make_room(dataset, self._body.size or 0, self._arena)
            async with aclosing(self._pieces(_STAGING_BYTES)) as pieces:
                async for piece in pieces:
                    await store.make_room(dataset, record.bytes + piece.size, self._arena)
                    await store.write(dataset.upload, piece, record.bytes)
                    record.bytes += piece.size
            await store.seal(dataset)
        return dataset

    async def part(self, dataset: Dataset, offset: int) -> None:
        size = dataset.record.bytes
        _check_end(offset + (self._body.size or 0), size)
        if dataset.ready or dataset.sealing:
            if not dataset.ready:
                await self._store.seal(dataset)
            await self._check_repeat(dataset, offset)
            return
        writing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        dataset.writers.add(writing)
        try:
            dataset.received.add(offset, await self._write(dataset, offset))
        finally:
            dataset.writers.remove(writing)
            writing.set_result(None)
            dataset.await_more()
        if dataset.deleted:
            raise Problem("not_found", "The dataset was deleted while this part arrived. Upload it again.")
        if dataset.received.size == size:
            await self._store.seal(dataset)

    async def _write(self, dataset: Dataset, position: int) -> int:
        size = dataset.record.bytes
        if dataset.memory:
            with dataset.memory.retain() as memory:
                position = await self._body.read_into(memory.lease, position, size)
            _check_end(position + len(await self._body.peek(1)), size)
            return position
        assert dataset.upload is not None
        with dataset.upload.retain() as file:
            async with aclosing(self._pieces(_STAGING_BYTES)) as pieces:
                async for piece in pieces:
                    _check_end(position + piece.size, size)
                    await self._store.write(file, piece, position)
                    position += piece.size
        return position

    async def _check_repeat(self, dataset: Dataset, position: int) -> None:
        """A ready dataset never changes, but a caller who missed the answer may send a part again."""
        with await self._store.content(dataset) as stored:
            async with aclosing(self._pieces(_COMPARED_BYTES)) as pieces:
                async for piece in pieces:
                    if bytes(piece.view) != await stored.read(position, piece.size):
                        raise Problem("conflict", "The dataset is ready and has other bytes there. Upload a new one.")
                    position += piece.size

    async def _pieces(self, size: int) -> AsyncGenerator[InMemory, None]:
        size = min(size, self._body.size or size, max(self._arena.limit // 16, _COMPARED_BYTES))
        [staging] = await self._arena.lease(size)
        with staging:
            while end := await self._body.read_into(staging, 0, size):
                with InMemory(staging, 0, end) as piece:
                    yield piece


def _check_end(end: int, size: int) -> None:
    if end > size:
        raise Problem("invalid_option", f"The part runs past the dataset's {size:,} bytes. Check offset.")
