"""Objects in S3, as the API process sees them. Only helpers talk to the store."""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from service.core.errors import Problem, quote
from service.core.settings import Settings
from service.memory.arena import Arena
from service.memory.content import Content
from service.memory.spans import Span
from service.storage.listing import Entry, Listing
from service.storage.object_roots import key_of
from service.workers import helper_protocol as m
from service.workers.helper_pool import HelperPool, place_of, with_retries

_MOST_BYTES = 10_000 * m.UPLOAD_PART_BYTES
_PARTS_AT_ONCE = 8
_WORKING_SHARE = 16  # of the budget


class ObjectStore:
    def __init__(self, settings: Settings, arena: Arena, helpers: HelperPool) -> None:
        self._arena, self._helpers = arena, helpers
        self._access = m.StoreAccess(settings.object_roots, settings.upload_timeout)

    def check_allowed(self, *urls: str) -> None:
        for url in urls:
            key_of(url, self._access.roots)

    async def list_parts(self, urls: Sequence[str]) -> Listing:
        self.check_allowed(*urls)
        listing: Listing = await self._ask(m.ListParts(self._access, [*urls]))
        return listing

    async def find(self, url: str) -> list[Entry]:
        """The object of this name, or else all that are under it."""
        self.check_allowed(url)
        found: list[Entry] = await self._ask(m.FindObjects(self._access, url))
        return found

    async def check_target(self, url: str, overwrite: bool) -> list[Entry]:
        """Returns the object that would be replaced, if there is one."""
        found = await self.find(url)
        if url.endswith("/") or url.count("/") < 3 or any(entry.path != url for entry in found):
            raise Problem("conflict", f"{quote(url)} is a bucket or a prefix. Name an object under it, or give parts.")
        if found and not overwrite:
            raise Problem("conflict", f"{quote(url)} exists. Give overwrite=true to replace it.")
        return found

    async def download(self, parts: Sequence[Entry], spans: Sequence[Span], target: Content) -> None:
        """A span that is shorter than its object gets the start of it."""
        objects = [m.ObjectSpan(part.path, part.size, *span) for part, span in zip(parts, spans, strict=True)]
        await self._ask(m.Download(self._access, place_of(target)[0], objects), target)

    async def upload(self, url: str, data: Content, once_sent: Callable[[], Awaitable[None]] | None = None) -> None:
        """The object appears after `once_sent` has returned, and not at all if that or anything else fails."""
        await self.upload_spans({url: (0, data.size)}, data, once_sent)

    async def upload_spans(
        self, spans: dict[str, Span], data: Content, once_sent: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        objects = [m.ObjectSpan(url, stop - start, start, stop) for url, (start, stop) in spans.items()]
        if any(each.size > _MOST_BYTES for each in objects):
            raise Problem("too_large", f"An object holds at most {_MOST_BYTES:,} bytes. Give parts.")
        at_once = max(1, min(_PARTS_AT_ONCE, self._arena.limit // _WORKING_SHARE // m.UPLOAD_PART_BYTES))
        with await self._arena.charge(min(data.size, at_once * m.UPLOAD_PART_BYTES)):
            await self._ask(m.Upload(self._access, place_of(data)[0], objects, at_once), data, once_sent)

    async def copy(self, targets: dict[str, str]) -> None:
        """Within the store, from each key to its value."""
        await self._ask(m.CopyObjects(self._access, targets))

    async def delete(self, urls: Sequence[str]) -> None:
        """One that ends in a slash stands for all that is under it."""
        if urls:
            await self._ask(m.DeleteObjects(self._access, [*urls]))

    async def _ask(
        self, job: m.StoreJob, data: Content | None = None, once_sent: Callable[[], Awaitable[None]] | None = None
    ) -> Any:
        async def attempt() -> Any:
            async with self._helpers.borrow(data.size if data else 0, *filter(None, [data])) as helper:
                try:
                    reply = await helper.exchange(job, place_of(data)[1] if data else [])
                    if isinstance(reply, m.Sent):
                        if once_sent:
                            await once_sent()
                        reply = await helper.exchange(m.Granted())
                except Problem:
                    helper.is_reusable &= not isinstance(job, m.Upload)  # it still holds the unfinished stream
                    raise
            assert isinstance(reply, m.StoreReply)
            return pickle.loads(reply.pickled)

        return await with_retries(attempt)
