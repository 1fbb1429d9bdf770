"""One dataset, and how it is described to callers."""

import asyncio
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from service.formats.registry import MEDIA_TYPES, FormatName
from service.formats.schema import parse_dtype, type_name
from service.memory.content import CacheTag, InMemory, OnDisk
from service.memory.spans import Spans
from service.storage.catalogue import Record
from service.storage.facts import Facts, SortedBy
from service.storage.sources import RawLayout, Upload

# How long an upload that nobody adds to is kept, and a dataset in memory that has no ttl.
FORGOTTEN_SECONDS = 3600.0


class Description(BaseModel):
    id: str
    state: Literal["uploading", "ready"]
    bytes: int
    received_bytes: int
    durable: bool
    format: str | None
    dtype: str | None
    shape: list[int] | None
    value_dtype: str | None
    columns: list[str] | None
    sorted_by: list[SortedBy] | None
    created_at: datetime
    expires_at: datetime | None
    sha256: str | None


def new_record(owner: str, size: int, format: FormatName | None, raw: RawLayout, id: str | None = None) -> Record:
    dtype, value_dtype = (name and type_name(name) for name in (raw.dtype, raw.value_dtype))
    shape = raw.shape and ",".join(map(str, raw.shape))
    return Record(
        id or f"ds_{secrets.token_hex(12)}", owner, size, format, dtype, shape or None, value_dtype, time.time()
    )


@dataclass
class PartUpload:
    """A part in flight. From `start` to `stop`, no other may write the bytes that are still missing."""

    body: Upload
    start: int
    stop: int


class Dataset:
    def __init__(self, record: Record, durable: bool, ttl: float | None) -> None:
        self.record = record
        self.facts = Facts()
        self.inspection: asyncio.Task[None] | None = None  # which finds the facts
        self.tag = CacheTag(record.id)
        self.durable = durable
        self.ttl = ttl if ttl or durable else FORGOTTEN_SECONDS
        self.ready = False
        self.deleted = False
        self.memory: InMemory | None = None
        self.upload: OnDisk | None = None  # a durable one's file, until it is ready
        self.disk_bytes = 0  # taken from the budget
        self.received = Spans()
        self.writers: dict[asyncio.Future[None], PartUpload] = {}  # each future is done once its part has ended
        self.sealing: asyncio.Future[None] | None = None  # from the moment every byte is there
        self.opening = asyncio.Lock()  # so that callers who come together hash its file once

    @property
    def media_type(self) -> str:
        return next((media for name, media in MEDIA_TYPES.items() if name == self.record.format), "")

    @property
    def raw_layout(self) -> RawLayout:
        record = self.record
        shape = tuple(map(int, record.shape.split(","))) if record.shape else None
        dtype, value_dtype = (name and parse_dtype(name) for name in (record.dtype, record.value_dtype))
        return RawLayout(dtype, shape, value_dtype)

    @property
    def expired(self) -> bool:
        is_changing = not self.ready and (self.writers or self.sealing)
        return not is_changing and self.record.expires_at is not None and self.record.expires_at <= time.time()

    def await_more(self) -> None:
        self.record.expires_at = time.time() + min(self.ttl or FORGOTTEN_SECONDS, FORGOTTEN_SECONDS)

    def describe(self) -> Description:
        record, facts = self.record, self.facts
        shape = self.raw_layout.shape or facts.shape
        return Description(
            id=record.id,
            state="ready" if self.ready else "uploading",
            bytes=record.bytes,
            received_bytes=record.bytes if self.ready else self.received.size,
            durable=self.durable,
            format=record.format,
            dtype=record.dtype or facts.dtype,
            shape=None if shape is None else list(shape),
            value_dtype=record.value_dtype,
            columns=None if facts.columns is None else list(facts.columns),
            sorted_by=None if facts.sorted_by is None else list(facts.sorted_by),
            created_at=datetime.fromtimestamp(record.created_at, UTC),
            expires_at=None if record.expires_at is None else datetime.fromtimestamp(record.expires_at, UTC),
            sha256=record.sha256,
        )
