"""A request's body, read straight into memory that the budget has granted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from gpu.memory.units import KIB, MIB
from service.arena import Arena, Lease
from service.errors import ClientGone, Problem, quote
from service.formats.media import media_type
from service.settings import Settings

# A transfer must move this much within each time-out, so a trickle cannot hold memory for ever.
PROGRESS_BYTES = 64 * KIB
# Most jobs are over by then, and are spared the cost of a task that listens for a disconnect.
_WATCH_AFTER_SECONDS = 0.02


class Body:
    def __init__(self, request: Request, settings: Settings) -> None:
        headers = request.headers
        self._receive = request.receive
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._received = 0
        self._complete = False
        self._due: float | None = None
        self._due_bytes = 0
        self._deadline: asyncio.Timeout | None = None
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._gone = False
        self.media_type = media_type(headers.get("content-type", ""))
        self.waits_for_continue = "expect" in headers
        self.size = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        if (encoding := headers.get("content-encoding", "identity")) != "identity":
            raise Problem("unsupported_format", f"Content-Encoding {quote(encoding)} is not supported. Send it plain.")
        self._check_size(self.size or 0)

    @asynccontextmanager
    async def supervised(self) -> AsyncIterator[None]:
        """From the end of the upload, stops the block if the caller leaves or time runs out."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            if self._gone:
                raise ClientGone from None
            seconds = self._settings.job_timeout
            raise Problem(
                "timeout", f"The job took over {seconds:g} s. Send less, or raise SORTYARD_JOB_TIMEOUT."
            ) from None
        finally:
            self._deadline = None
            if self._watcher:
                self._watcher.cancel()

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that are left, without consuming them."""
        while len(self._unread) < size and not self._complete:
            self._unread += await self._next_chunk()
        return bytes(self._unread[:size])

    def skip(self, size: int) -> None:
        """Drops bytes that `peek` has shown."""
        del self._unread[:size]

    async def read_into(self, lease: Lease, start: int, stop: int) -> int:
        """Returns where the bytes end, which is before `stop` only at the end of the body."""
        view = lease.view
        chunk, self._unread = memoryview(self._unread), bytearray()
        while True:
            taken = min(len(chunk), stop - start)
            view[start : start + taken] = chunk[:taken]
            start += taken
            if start == stop or self._complete:
                self._unread += chunk[taken:]
                return start
            chunk = memoryview(await self._next_chunk())

    async def read_rest(self, arena: Arena, most: int | None = None) -> Lease:
        """All that is left, or some amount over `most`. Without a length, the lease grows."""
        [lease] = await arena.lease(0 if self.size is None else self.size - self._received + len(self._unread))
        try:
            end = await self.read_into(lease, 0, lease.size)
            while await self.peek(1) and (most is None or end <= most):
                await arena.grow(lease, end + max(end // 4, MIB // 4))
                end = await self.read_into(lease, end, lease.size)
        except BaseException:
            lease.release()
            raise
        arena.shrink(lease, end)
        return lease

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if limit is not None and size > limit:
            raise Problem(
                "too_large", f"The body is over {limit:,} bytes. Send less, or raise SORTYARD_MAX_BODY_BYTES."
            )

    async def _next_chunk(self) -> bytes:
        if self._due is None or self._received >= self._due_bytes:
            self._due = self._settings.upload_timeout
            self._due_bytes = self._received + PROGRESS_BYTES
        # Only time spent waiting for the caller counts against it.
        started = self._loop.time()
        try:
            async with asyncio.timeout(self._due):
                message = await self._receive()
        except TimeoutError:
            raise Problem("upload_timeout", "The upload stalled. Send the whole body without pausing.") from None
        self._due -= self._loop.time() - started
        if message["type"] == "http.disconnect":
            raise ClientGone
        chunk: bytes = message.get("body", b"")
        self._received += len(chunk)
        self._check_size(self._received)
        if not message.get("more_body"):
            self._finish()
        return chunk

    def _finish(self) -> None:
        self._complete = True
        if self._deadline:
            self._deadline.reschedule(self._loop.time() + self._settings.job_timeout)
            self._watcher = self._loop.call_later(_WATCH_AFTER_SECONDS, self._start_watching)

    def _start_watching(self) -> None:
        self._watcher = self._loop.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if self._deadline and not self._deadline.expired():
            self._gone = True
            self._deadline.reschedule(0)
