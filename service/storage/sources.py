"""Where a job's data comes from: the request's body, a dataset, or a file."""

from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from gpu.memory.units import MIB
from gpu.tasks import width
from service.core.errors import Problem
from service.formats import media
from service.formats.compression import Compression
from service.formats.joining.parts import Parts
from service.formats.registry import MEDIA_TYPES
from service.formats.schema import Column, Schema, array_schema
from service.memory.arena import Arena, Lease
from service.memory.content import Content, InMemory, OnDisk
from service.memory.segments import SegmentPart

SPOOLED_BYTES = 16 * MIB  # at a time
_HEAD_BYTES = 1024


class RawLayout(NamedTuple):
    """What raw bytes do not say about themselves."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    value_dtype: str | None = None

    def schema(self, size: int | None) -> Schema | None:
        """None if these and the number of bytes do not settle it."""
        return _raw_schema(self, size)


@lru_cache(maxsize=256)
def _raw_schema(raw: RawLayout, size: int | None) -> Schema | None:
    if raw.dtype is None:
        return None
    item_bytes = width(raw.dtype) + (width(raw.value_dtype) if raw.value_dtype else 0)
    shape = raw.shape or (None if size is None else (size // item_bytes,))
    if shape is None:
        return None
    if raw.value_dtype:
        return Schema("pairs", shape, (Column("keys", raw.dtype), Column("values", raw.value_dtype)))
    return array_schema(raw.dtype, shape)


class Source(Protocol):
    """Bytes that are read once, from start to end."""

    media_type: str
    charset: str | None
    compression: Compression | None  # as it was declared. The first bytes may show it too
    size: int | None
    waits_for_continue: bool  # reading its first byte tells the caller to send it all

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that are left, without consuming them."""

    def skip(self, size: int) -> None:
        """Drops bytes that `peek` has shown."""

    async def read_into(self, lease: Lease, start: int, stop: int) -> int:
        """Returns where the bytes end, which is before `stop` only at the end of the source."""

    async def read_rest(self, arena: Arena, most: int | None = None) -> InMemory:
        """All that is left, or some amount over `most`."""


class Upload(Source, Protocol):
    """A request's body."""

    def hurry(self, seconds: float) -> None:
        """Shortens its time-out, for a read that is under way too."""


class ContentSource:
    """A dataset or a file as a `Source`."""

    waits_for_continue = False

    def __init__(
        self, content: Content, content_type: str, compression: Compression | None = None, parts: Parts | None = None
    ) -> None:
        """Only Parquet may still be in `parts`."""
        self.parts = parts
        self.is_recoded = False  # to UTF-8, from the encoding that the options name
        self._content = content
        self._position = 0
        self.media_type, self.charset = media.media_type(content_type), media.charset(content_type)
        self.compression = compression
        self.size: int | None = content.size

    async def peek(self, size: int) -> bytes:
        if (tag := self._content.tag) is None or self._position + size > _HEAD_BYTES:
            return await self._content.read(self._position, size)
        if tag.head is None:
            tag.head = await self._content.read(0, _HEAD_BYTES)
        return tag.head[self._position : self._position + size]

    def skip(self, size: int) -> None:
        self._position += size

    @property
    def origin(self) -> Literal["memory", "file"]:
        return "memory" if isinstance(self._content, InMemory) else "file"

    def rest(self) -> tuple[Content, int]:
        """The content, and where what is unread begins."""
        return self._content, self._position

    async def read_into(self, lease: Lease, start: int, stop: int) -> int:
        assert not isinstance(self._content, InMemory) and (start, stop) == (0, lease.size), "a file is read whole"
        await self._content.read_into(self._position, lease)
        self._position += stop
        return stop

    async def read_rest(self, arena: Arena, most: int | None = None) -> InMemory:
        if isinstance(content := self._content, InMemory):
            return InMemory(content.lease, content.start + self._position, content.start + content.size)
        [lease] = await arena.lease(content.size - self._position)
        with lease:
            await self.read_into(lease, 0, lease.size)
            return InMemory(lease)


class SegmentSource:
    """Raw bytes in a caller's shared memory as a `Source`."""

    media_type = MEDIA_TYPES["raw"]
    charset: str | None = None
    compression: Compression | None = None
    waits_for_continue = False

    def __init__(self, part: SegmentPart) -> None:
        self._part = part
        self._position = 0
        self.size: int | None = part.size

    async def peek(self, size: int) -> bytes:
        """Only their number counts, since raw bytes are never sniffed and may not be there yet."""
        return bytes(min(size, self._part.size - self._position))

    def skip(self, size: int) -> None:
        self._position += size

    async def read_into(self, lease: Lease, start: int, stop: int) -> int:
        stop = min(stop, start + self._part.size - self._position)
        await self._part.read(self._position, lease.view[start:stop], lease)
        self._position += stop - start
        return stop

    async def read_rest(self, arena: Arena, most: int | None = None) -> InMemory:
        raise AssertionError("raw bytes of a known size are read into their job's own room")


async def check_empty(body: Source, option: str) -> None:
    if body.size or await body.peek(1):
        raise Problem("invalid_option", f"{option} takes the place of a body. Send one or the other.")


async def spool(body: Source, file: OnDisk, room: Lease) -> int:
    """Writes a body to a file of its size, and returns how much of it came."""
    received, most = 0, min(room.size, SPOOLED_BYTES)
    while received < file.size and (size := await body.read_into(room, 0, min(most, file.size - received))):
        with InMemory(room, 0, size) as piece:
            await file.write(piece, received)
        received += size
    return received
