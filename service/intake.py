"""Gets a request's data into the arena, refusing what cannot fit as soon as that is known."""

from contextlib import ExitStack
from typing import NamedTuple

from gpu.memory.units import KIB
from gpu.tasks import little_endian, width
from service.arena import Lease, pages
from service.body import Body
from service.errors import Problem, out_of_memory
from service.formats import codec, helper, json_reader, media, npy
from service.formats.media import Format
from service.formats.schema import Column, Schema, array_schema
from service.options import Options
from service.runtime import Runtime
from service.work import Work, prepare

# JSON this small is parsed in about a millisecond, so it may hold up the event loop.
_INLINE_JSON_BYTES = 32 * KIB


class Admitted(NamedTuple):
    work: Work
    data: Lease
    result: Lease
    encoded: Lease


def described_by(options: Options, size: int | None) -> Schema | None:
    """The schema of raw data, if the options and the body's size settle it."""
    if options.dtype is None:
        return None
    value_dtype = getattr(options, "value_dtype", None)
    item_bytes = width(options.dtype) + (width(value_dtype) if value_dtype else 0)
    shape = options.shape or (None if size is None else (size // item_bytes,))
    if shape is None:
        return None
    if value_dtype:
        return Schema("pairs", shape, (Column("keys", options.dtype), Column("values", value_dtype)))
    return array_schema(options.dtype, shape)


class Intake:
    def __init__(self, runtime: Runtime, options: Options, accept: str, body: Body, held: ExitStack) -> None:
        self._runtime = runtime
        self._arena = runtime.arena
        self._options = options
        self._accepted = media.accepted_formats(accept)
        self._body = body
        self._held = held

    async def admit(self) -> Admitted:
        body, options = self._body, self._options
        format = media.declared_format(body.media_type, options.dtype is not None)
        if getattr(options, "value_dtype", None) and format != "raw":
            raise Problem("invalid_option", "value_dtype is for a raw body, with dtype. For a table, use by.")
        if body.waits_for_continue:
            self._refuse_unseen(format)
        head = await body.peek(media.SNIFF_BYTES)
        if format == "raw":
            media.check_really_raw(head, body.media_type)
            return await self._raw()
        format = format or media.recognise(head, body.media_type)
        if format == "npy":
            header = await body.peek(npy.header_size(head))
            body.skip(len(header))
            return await self._packed(npy.parse_header(header), "npy", len(header))
        return await self._encoded(format)

    def _refuse_unseen(self, format: Format | None) -> None:
        """Reading the body's first byte tells the caller to send it all."""
        size = self._body.size
        if format == "json":
            self._check_json_size(size or 0)
        if format and (schema := described_by(self._options, size if format == "raw" else None)):
            self._plan(schema, format)
        elif size is not None and size > self._arena.limit:
            raise out_of_memory("host", size, self._arena.limit, retryable=False)

    def _plan(self, schema: Schema, format: Format) -> Work:
        dtype, shape = self._options.dtype, self._options.shape
        if dtype and (schema.form == "table" or little_endian(schema.columns[0].dtype) != dtype):
            raise Problem("invalid_option", "dtype is not the type that the body declares. Leave it out.")
        if shape and shape != schema.shape:
            raise Problem("invalid_option", f"shape is not the body's own, {schema.shape}. Leave it out.")
        work = prepare(self._options, schema, format, self._accepted)
        self._runtime.budgets.check(work)
        return work

    async def _lease(self, work: Work, *sizes: int) -> list[Lease]:
        try:
            leases = await self._arena.lease(*sizes)
        except Problem as refusal:
            required, available = refusal.fields["required_bytes"], refusal.fields["available_bytes"]
            raise self._runtime.budgets.shortage(work, "host", required, available) from None
        return [self._held.enter_context(lease) for lease in leases]

    async def _with_room(self, work: Work, data: Lease) -> Admitted:
        return Admitted(work, data, *await self._lease(work, work.result_bytes, work.encoded_bytes))

    async def _raw(self) -> Admitted:
        if schema := described_by(self._options, self._body.size):
            return await self._packed(schema, "raw", 0)
        data = self._held.enter_context(await self._body.read_rest(self._arena))
        schema = described_by(self._options, data.size)
        assert schema is not None
        _check_length(schema, data.size)
        return await self._with_room(self._plan(schema, "raw"), data)

    async def _packed(self, schema: Schema, format: Format, header_bytes: int) -> Admitted:
        """The body is the columns themselves, so the whole job's room is taken before it is read."""
        body = self._body
        if body.size is not None:
            _check_length(schema, body.size - header_bytes)
        work = self._plan(schema, format)
        data, result, encoded = await self._lease(work, schema.size, work.result_bytes, work.encoded_bytes)
        received = await body.read_into(data, 0, data.size)
        if await body.peek(1):
            raise Problem("malformed_input", f"The body goes on after its {schema.count:,} items. Check its shape.")
        _check_length(schema, received)
        return Admitted(work, data, result, encoded)

    async def _encoded(self, format: Format) -> Admitted:
        body, dtype = self._body, self._options.dtype
        if format == "json":
            self._check_json_size(body.size or 0)
            if len(text := await body.peek(_INLINE_JSON_BYTES + 1)) <= _INLINE_JSON_BYTES:
                reader = codec.open_reader(format, memoryview(text), dtype)
                work = self._plan(reader.schema, format)
                data, result, encoded = await self._lease(work, work.data.size, work.result_bytes, work.encoded_bytes)
                reader.fill(self._arena.view, data.offset)
                return Admitted(work, data, result, encoded)
        with await body.read_rest(self._arena, json_reader.MAX_BYTES if format == "json" else None) as text_lease:
            if format == "json":
                self._check_json_size(text_lease.size)
            work, data = await self._decode(format, text_lease)
        return await self._with_room(work, data)

    async def _decode(self, format: Format, text: Lease) -> tuple[Work, Lease]:
        span = helper.Measure(format, text.offset, text.offset + text.size)
        async with self._runtime.helpers.borrow() as decoder:
            working = (await decoder.ask(span, text)).size
            self._check_host(text.size, working)
            request = helper.Open(span, self._options.dtype, await decoder.allow(working))
            schema = (await decoder.ask(request, text)).schema
            assert schema is not None
            work = self._plan(schema, format)
            self._check_host(text.size, working, schema.size)
            [data] = await self._lease(work, schema.size)
            await decoder.ask(helper.Fill(data.offset), text, data)
        return work, data

    def _check_host(self, *sizes: int) -> None:
        """What this request itself holds at once is not worth retrying for."""
        if (required := sum(map(pages, sizes))) > self._arena.limit:
            raise out_of_memory("host", required, self._arena.limit, retryable=False)

    @staticmethod
    def _check_json_size(size: int) -> None:
        if size > json_reader.MAX_BYTES:
            raise Problem("too_large", f"JSON is limited to {json_reader.MAX_BYTES:,} bytes. Send .npy or raw bytes.")


def _check_length(schema: Schema, size: int) -> None:
    if size != schema.size:
        raise Problem(
            "malformed_input",
            f"The body has {size:,} bytes of items, but {schema.count:,} items of {schema.item_bytes} bytes "
            f"take {schema.size:,}. Check its type and shape, and that it is whole.",
        )
