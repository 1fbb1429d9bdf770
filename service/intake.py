"""Gets a job's data into the arena, refusing what cannot fit as soon as that is known."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import NamedTuple

from gpu.memory.units import KIB
from gpu.tasks import little_endian
from service.arena import Lease, pages
from service.content import InMemory
from service.errors import Problem, out_of_memory
from service.formats import codec, helper, json_reader, media, npy
from service.formats.media import Format
from service.formats.schema import Schema, check_length
from service.options import Options
from service.runtime import Runtime
from service.sources import RawLayout, Source
from service.work import Work, prepare

# JSON this small is parsed in about a millisecond, so it may hold up the event loop.
_INLINE_JSON_BYTES = 32 * KIB


class Admitted(NamedTuple):
    work: Work
    data: InMemory
    result: Lease
    encoded: Lease


class _Found(NamedTuple):
    """Data whose schema is known, and the way to get the rest of it."""

    schema: Schema
    format: Format
    load: Callable[[Work], Awaitable[Admitted]]


class Intake:
    def __init__(
        self,
        runtime: Runtime,
        options: Options,
        accepted: media.Accepted,
        source: Source,
        raw: RawLayout,
        held: ExitStack,
    ) -> None:
        self._runtime = runtime
        self._arena = runtime.arena
        self._options = options
        self._accepted = accepted
        self._source = source
        self._raw = raw
        self._held = held  # the job's memory is released when this closes
        self._decoding = AsyncExitStack()  # the undecoded body and its helper

    async def plan(self) -> Work:
        async with self._decoding:
            found = await self._inspect()
            return self._prepare(found.schema, found.format)

    async def admit(self) -> Admitted:
        async with self._decoding:
            found = await self._inspect()
            work = self._prepare(found.schema, found.format)
            self._runtime.budgets.check(work)
            return await found.load(work)

    async def _inspect(self) -> _Found:
        source = self._source
        format = media.declared_format(source.media_type, self._raw.dtype is not None)
        if self._raw.value_dtype and format != "raw":
            raise Problem("invalid_option", "value_dtype is for a raw body, with dtype. For a table, use by.")
        if source.waits_for_continue:
            self._refuse_unseen(format)
        head = await source.peek(media.SNIFF_BYTES)
        if format == "raw":
            media.check_really_raw(head, source.media_type)
            return await self._inspect_raw()
        format = format or media.recognise(head, source.media_type)
        if format == "npy":
            header = await source.peek(npy.header_size(head))
            source.skip(len(header))
            return self._packed(npy.parse_header(header), "npy", len(header))
        return await self._inspect_encoded(format)

    def _refuse_unseen(self, format: Format | None) -> None:
        """Reading the body's first byte tells the caller to send it all."""
        size = self._source.size
        _check_size(format, size or 0)
        if format and (schema := self._raw.schema(size if format == "raw" else None)):
            self._runtime.budgets.check(self._prepare(schema, format))
        elif size is not None:
            self._check_host(size)

    def _prepare(self, schema: Schema, format: Format) -> Work:
        dtype, shape, _ = self._raw
        if dtype and (schema.form == "table" or little_endian(schema.columns[0].dtype) != dtype):
            raise Problem("invalid_option", "dtype is not the type that the data declares. Leave it out.")
        if shape and shape != schema.shape:
            raise Problem("invalid_option", f"shape is not the data's own, {schema.shape}. Leave it out.")
        return prepare(self._options, schema, format, self._accepted)

    async def _inspect_raw(self) -> _Found:
        if schema := self._raw.schema(self._source.size):
            return self._packed(schema, "raw", 0)
        data = self._held.enter_context(await self._source.read_rest(self._arena))
        schema = self._raw.schema(data.size)
        assert schema is not None
        check_length(schema, data.size)
        return _Found(schema, "raw", partial(self._with_room, data=data))

    def _packed(self, schema: Schema, format: Format, header_bytes: int) -> _Found:
        """The bytes are the columns themselves, so the whole job's room is taken before they are read."""
        source = self._source
        if source.size is not None:
            check_length(schema, source.size - header_bytes)

        async def load(work: Work) -> Admitted:
            if data := source.in_place():
                return await self._with_room(work, self._held.enter_context(data))
            job = await self._with_room(work)
            received = await source.fill(job.data.lease)
            if await source.peek(1):
                raise Problem("malformed_input", f"The body goes on after its {schema.count:,} items. Check its shape.")
            check_length(schema, received)
            return job

        return _Found(schema, format, load)

    async def _inspect_encoded(self, format: Format) -> _Found:
        source = self._source
        _check_size(format, source.size or 0)
        if format == "json" and len(small := await source.peek(_INLINE_JSON_BYTES + 1)) <= _INLINE_JSON_BYTES:
            reader = codec.open_reader(format, memoryview(small), self._raw.dtype, None)

            async def load_inline(work: Work) -> Admitted:
                job = await self._with_room(work)
                reader.fill(self._arena.view, job.data.offset)
                return job

            return _Found(reader.schema, format, load_inline)

        most = json_reader.MAX_BYTES if format == "json" else None
        text = self._decoding.enter_context(await source.read_rest(self._arena, most))
        _check_size(format, text.size)
        decoder = await self._decoding.enter_async_context(self._runtime.helpers.borrow())
        span = helper.Measure(format, text.offset, text.offset + text.size)
        working = (await decoder.ask(span, text)).size
        self._check_host(text.size, working)
        opening = helper.Open(span, self._raw.dtype, self._options.offsets, await decoder.allow(working))
        schema = (await decoder.ask(opening, text)).schema
        assert schema is not None

        async def load(work: Work) -> Admitted:
            self._check_host(text.size, working, work.data.size)
            [lease] = await self._lease(work, work.data.size)
            await decoder.ask(helper.Fill(lease.offset), text, lease)
            await self._decoding.aclose()  # its memory may be needed for the answer
            return await self._with_room(work, self._held.enter_context(InMemory(lease)))

        return _Found(schema, format, load)

    async def _with_room(self, work: Work, data: InMemory | None = None) -> Admitted:
        if data:
            return Admitted(work, data, *await self._lease(work, work.result_bytes, work.encoded_bytes))
        lease, result, encoded = await self._lease(work, work.data.size, work.result_bytes, work.encoded_bytes)
        return Admitted(work, self._held.enter_context(InMemory(lease)), result, encoded)

    async def _lease(self, work: Work, *sizes: int) -> list[Lease]:
        try:
            leases = await self._arena.lease(*sizes)
        except Problem as refusal:
            required, available = refusal.fields["required_bytes"], refusal.fields["available_bytes"]
            raise self._runtime.budgets.shortage(work, "host", required, available) from None
        return [self._held.enter_context(lease) for lease in leases]

    def _check_host(self, *sizes: int) -> None:
        """What this request itself holds at once is not worth retrying for."""
        if (required := sum(map(pages, sizes))) > self._arena.limit:
            raise out_of_memory("host", required, self._arena.limit, retryable=False)


def _check_size(format: Format | None, size: int) -> None:
    if format == "json" and size > json_reader.MAX_BYTES:
        raise Problem("too_large", f"JSON is limited to {json_reader.MAX_BYTES:,} bytes. Send .npy or raw bytes.")
