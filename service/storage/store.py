"""All the datasets of one server, from their first byte to their deletion."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from pydantic import ValidationError

from service.core.errors import Problem, quote
from service.core.tenants import Tenants
from service.memory.arena import Arena
from service.memory.content import Content, InMemory, OnDisk
from service.memory.refcount import in_thread, opened_in_thread, to_its_end
from service.storage.catalogue import Record
from service.storage.dataset import Dataset
from service.storage.disk import DiskBudget, reserve
from service.storage.facts import Facts
from service.storage.state import StateFolder

# Each durable upload holds a file open until it is complete.
_MOST_OPEN_FILES = 256


def _not_found(id: str) -> Problem:
    return Problem("not_found", f"There is no dataset {quote(id)}. It may have expired: upload it again.")


class DatasetStore:
    def __init__(
        self,
        folder: StateFolder | None,
        disk: DiskBudget,
        tenants: Tenants,
        unreadable: bool,
        on_deleted: Callable[[str], None],
    ) -> None:
        self._on_deleted = on_deleted
        self._folder = folder
        self._unreadable = unreadable  # there is a state folder, and what it holds is not known
        self._disk = disk
        self._tenants = tenants
        self._datasets: dict[str, Dataset] = {}
        self._open_files = 0
        for record in folder.catalogue.records_at_start if folder else []:
            dataset = self._datasets[record.id] = Dataset(record, durable=True, ttl=None)
            dataset.ready = True
            with suppress(KeyError, ValidationError):
                dataset.facts = Facts.model_validate_json(self._state.catalogue.facts_at_start[record.id])
            self._hold_on_disk(dataset, record.bytes)

    @property
    def _state(self) -> StateFolder:
        if self._folder is None:
            raise Problem("forbidden", "This server has no writable SORTYARD_STATE_DIR. Use durable=false.")
        return self._folder

    def check_readable(self) -> None:
        if self._unreadable:
            detail = "The server cannot read SORTYARD_STATE_DIR. Give the folder to the server's user and restart."
            raise Problem("forbidden", detail)

    def owned_by(self, owner: str) -> list[Dataset]:
        self.check_readable()
        return [dataset for dataset in self._datasets.values() if dataset.record.owner == owner and not dataset.expired]

    def find(self, owner: str, id: str) -> Dataset:
        dataset = self._datasets.get(id)
        if dataset is None or dataset.record.owner != owner or dataset.expired:
            self.check_readable()
            raise _not_found(id)
        return dataset

    @asynccontextmanager
    async def creating(self, record: Record, durable: bool, ttl: float | None) -> AsyncIterator[Dataset]:
        """The dataset is listed if the block ends well; otherwise nothing of it is left."""
        if durable and self._open_files >= _MOST_OPEN_FILES:
            raise Problem("quota_exceeded", f"{_MOST_OPEN_FILES} durable uploads are open. Finish or delete some.")
        if durable:
            self._state.check_writable()
        dataset = Dataset(record, durable, ttl)
        try:
            if durable:
                dataset.upload = OnDisk(await asyncio.to_thread(self._state.begin, record.id))
                self._open_files += 1
            yield dataset
        except BaseException:
            await to_its_end(self._discard(dataset))
            raise
        if not dataset.ready:
            dataset.await_more()
        self._datasets[record.id] = dataset

    async def make_room(self, dataset: Dataset, size: int, arena: Arena) -> None:
        """For a durable dataset, this may be called again with a larger size."""
        if dataset.upload:
            start, more = dataset.disk_bytes, size - dataset.disk_bytes
            if more > 0:
                self._disk.take(more, self._tenants[dataset.record.owner])
                dataset.disk_bytes = size
                await in_thread(partial(reserve, dataset.upload.descriptor, start, more), dataset.upload)
            return
        [lease] = await arena.lease(max(size, 1))  # even an empty one counts, so their number is bounded
        with lease:
            dataset.memory = InMemory(lease, 0, size)
        arena.outlive_request(lease)

    async def keep(self, record: Record, data: Content, durable: bool, ttl: float | None, arena: Arena) -> Dataset:
        async with self.creating(record, durable, ttl) as dataset:
            if dataset.upload or not data.size:
                await self.make_room(dataset, data.size, arena)
            elif isinstance(data, InMemory):
                dataset.memory = InMemory(data.lease, data.start, data.start + data.size)
                arena.outlive_request(data.lease)
            else:
                await self.make_room(dataset, data.size, arena)
                assert dataset.memory is not None
                await data.read_into(0, dataset.memory.lease)
            if dataset.upload:
                await dataset.upload.write(data, 0)
            await self.seal(dataset)
        return dataset

    async def seal(self, dataset: Dataset) -> None:
        """Makes a dataset that has all its bytes ready, once no part is being written to it."""
        dataset.sealing = dataset.sealing or asyncio.ensure_future(self._seal(dataset))
        try:
            await to_its_end(dataset.sealing)
        except Exception:
            await self.delete(dataset)  # after a failed fsync, its bytes cannot be trusted
            raise

    async def content(self, dataset: Dataset) -> Content:
        """The caller releases it. It stays readable even if the dataset is deleted meanwhile."""
        record = dataset.record
        if not dataset.ready:
            detail = f"The dataset has {dataset.received.size:,} of its {record.bytes:,} bytes. Send the other parts."
            raise Problem("conflict", detail)
        content = dataset.memory.retain() if dataset.memory else await self._open(dataset)
        content.tag = dataset.tag
        return content

    async def _open(self, dataset: Dataset) -> OnDisk:
        try:
            async with dataset.opening:
                return await opened_in_thread(partial(self._state.open, dataset.record))
        except Problem:
            if dataset.deleted:
                raise _not_found(dataset.record.id) from None
            raise

    async def note(self, dataset: Dataset, facts: Facts) -> None:
        dataset.facts = facts
        if dataset.durable and self._state.is_writable:
            with suppress(Problem):  # then they are not known after a restart
                await asyncio.to_thread(self._state.catalogue.save_facts, dataset.record.id, facts.model_dump_json())

    async def delete(self, dataset: Dataset) -> None:
        if dataset.durable and dataset.ready:
            self._state.check_writable()
        if self._datasets.pop(dataset.record.id, None):
            await to_its_end(self._discard(dataset))

    async def delete_expired(self) -> None:
        for dataset in [dataset for dataset in self._datasets.values() if dataset.expired]:
            if not dataset.durable or self._state.is_writable:
                await self.delete(dataset)
        if self._folder:
            await asyncio.to_thread(self._folder.retry_removals)

    def _hold_on_disk(self, dataset: Dataset, size: int) -> None:
        self._disk.count(size - dataset.disk_bytes, self._tenants[dataset.record.owner])
        dataset.disk_bytes = size

    async def _seal(self, dataset: Dataset) -> None:
        if dataset.writers:
            await asyncio.wait(dataset.writers)
        if dataset.deleted:
            raise _not_found(dataset.record.id)
        record = dataset.record
        record.expires_at = None if dataset.ttl is None else time.time() + dataset.ttl
        if file := dataset.upload:
            await in_thread(partial(self._state.commit, record, file.descriptor), file)
            self._hold_on_disk(dataset, record.bytes)
            self._close_upload(dataset)
        dataset.ready = True

    def _close_upload(self, dataset: Dataset) -> None:
        if dataset.upload:
            dataset.upload.release()
            dataset.upload = None
            self._open_files -= 1

    async def _discard(self, dataset: Dataset) -> None:
        dataset.deleted = True
        self._on_deleted(dataset.record.id)
        if dataset.memory:
            dataset.memory.release()
            dataset.memory = None
        if not dataset.durable or self._folder is None:
            return
        # A commit that is under way would otherwise list it again.
        if dataset.sealing and not dataset.writers:
            await asyncio.wait([dataset.sealing])
        self._close_upload(dataset)
        try:
            await asyncio.to_thread(self._state.remove, Record, dataset.record.id)
        finally:
            self._hold_on_disk(dataset, 0)
