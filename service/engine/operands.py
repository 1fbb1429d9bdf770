"""Tells the worker where a program's inputs and outputs are, and which of them it may have already."""

from collections.abc import Awaitable, Callable, Sequence

from gpu import messages as m
from gpu.memory.cache import CacheKey
from gpu.memory.units import KIB
from gpu.places import Extents, Source, packed
from service.memory.arena import Lease
from service.memory.content import CacheTag, Content, InMemory
from service.memory.refcount import Held
from service.memory.segments import SegmentPart

Holder = Lease | Content | SegmentPart

# Less is copied in the time that the cache takes to make room.
_LEAST_CACHED_BYTES = 64 * KIB


class Operands:
    __slots__ = ("cacheable", "files", "owners", "shared", "sources", "targets", "unread")

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.targets: list[Extents] = []
        self.files: list[int] = []  # the descriptors that those number
        self.owners: list[Held] = []  # what must stay while the worker may touch it
        self.cacheable: dict[int, tuple[CacheTag, CacheKey]] = {}  # by input
        self.shared: dict[int, tuple[SegmentPart, bool]] = {}  # by file, and whether it is the input
        # Datasets that need not be read from their files while the card has them.
        self.unread: dict[str, Callable[[], Awaitable[None]]] = {}

    def places(self, holder: Holder, start: int, sizes: list[int], is_input: bool = True) -> list[Extents]:
        """One after another in the holder."""
        self.owners.append(holder)
        if isinstance(holder, (Lease, InMemory)):
            return packed(sizes, holder.offset + start)
        if isinstance(holder, SegmentPart):
            self.shared[len(self.files)] = holder, is_input
            start += holder.start
            holder = holder.segment.file
        self.files.append(holder.descriptor)
        return packed(sizes, start, len(self.files) - 1)

    def allow_caching(self, number: int, tag: CacheTag | None, start: int, size: int) -> bool:
        """For an input that is these bytes of a dataset."""
        if tag is None or size < _LEAST_CACHED_BYTES:
            return False
        self.cacheable[number] = tag, (tag.id, start, size)
        return True

    async def read(self, but_for_cached: bool) -> None:
        cached = {tag.id for tag, _ in self.cacheable.values() if tag.was_cached and but_for_cached}
        for id in self.unread.keys() - cached:
            await self.unread.pop(id)()

    async def await_shared_input(self) -> None:
        for part, is_input in self.shared.values():
            if is_input:
                await part.await_filled()

    def tell(self, job: m.WorkerJob, may_cache: bool) -> None:
        if may_cache and self.cacheable:
            job.cache_keys = {number: key for number, (_, key) in self.cacheable.items()}
            job.only_cached = [*self.unread]
        for file, (part, is_input) in self.shared.items():
            counts: m.Counter = "filled" if is_input else "delivered"
            job.segments[file] = m.SegmentUse(part.segment.id, part.segment.size, counts if part.overlaps else None)

    def note_cached(self, ids: Sequence[str]) -> None:
        for tag, _ in self.cacheable.values():
            tag.was_cached = tag.id in ids
