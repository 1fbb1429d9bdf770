"""Finds out what a job's source holds, refusing what cannot fit as soon as that is known."""

from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple

from gpu.memory.units import KIB
from gpu.tasks import little_endian
from service.core.errors import Problem, out_of_memory
from service.engine.array_plan import ArrayPlan, plan_array
from service.engine.receiving import await_turn, expand_source, spooled_if_large
from service.engine.request import JobRequest
from service.engine.reservation import Reservation, Resources
from service.engine.table_demand import spill_outlook
from service.engine.table_run import TableInput, table_input
from service.formats import codec, compression, media
from service.formats.compression import Compression
from service.formats.json import array_reader
from service.formats.numpy import npy
from service.formats.registry import ENCODED_FORMATS, FORMATS, TABLE_FORMATS, FormatName
from service.formats.schema import ArrayOptions, Schema, check_length
from service.memory.arena import pages
from service.memory.content import Content, InMemory
from service.memory.demand import Origin
from service.memory.segments import SegmentPart
from service.operations.options import JobOptions
from service.storage.sources import ContentSource, RawLayout, Source, spool
from service.workers import helper_protocol as m
from service.workers.helper_pool import with_retries

# JSON this small is parsed in about a millisecond, so it may hold up the event loop.
_INLINE_JSON_BYTES = 32 * KIB
_TEXT_SNIFF_BYTES = 4 * KIB
_SEARCHED_BYTES = 64 * KIB  # at a time, for a line break


class ArrayInput(NamedTuple):
    """An array whose schema is known. Its items are in `content` from `start` on, or still to come from `unread`."""

    plan: ArrayPlan
    content: Content | None = None
    start: int = 0
    unread: Source | None = None
    parsed: codec.ArrayReader | None = None  # or in the reader of a small body

    async def receive(self, reservation: Reservation) -> None:
        source, data = self.unread, reservation.data
        if self.parsed and isinstance(data, InMemory):
            self.parsed.fill(data.view, 0)
        if source is None or data is self.content or isinstance(data, SegmentPart):
            return
        if isinstance(data, InMemory):
            received = await source.read_into(data.lease, 0, data.size)
        else:
            received = await spool(source, data, reservation.workspace.room)
        schema = self.plan.data
        if await source.peek(1):
            raise Problem("malformed_input", f"The body goes on after its {schema.count:,} items. Check its shape.")
        check_length(schema, received)

    def conversion(self, answer: Content) -> TableInput | None:
        """If the answer is wanted in a format that only holds tables."""
        plan = self.plan
        if plan.table_format is None:
            return None
        kept = {"spill", "escape_formulas", "compression", "row_group_rows", "parts"}
        options = JobOptions().model_copy(update=plan.options.model_dump(include=kept))
        return TableInput(answer, plan.format, plan.table_format, options)


def answer_format(found: ArrayInput | TableInput) -> str:
    if isinstance(found, ArrayInput):
        return found.plan.table_format or found.plan.format
    return found.answer_format or found.format


class Inspector:
    def __init__(
        self, resources: Resources, request: JobRequest, source: Source, raw: RawLayout, held: ExitStack
    ) -> None:
        self._resources, self._arena, self._held = resources, resources.arena, held
        self._request, self._options = request, request.options
        self._source, self._raw = source, raw
        self._spills = resources.budgets.spills(self._options.spill)
        path = self._options.out_path
        named = self._options.result_format or (None if path is None else media.format_of_name(path))
        self._accepted = (named,) if named else media.accepted_formats(request.accept)

    async def inspect(self) -> ArrayInput | TableInput:
        source = self._source
        if self._options.generate:
            return self._generated()
        has_dtype = self._raw.dtype is not None
        format = "lines" if self._options.lines else media.declared_format(source.media_type, has_dtype)
        if self._raw.value_dtype and format != "raw":
            raise Problem("invalid_option", "value_dtype is for a raw body, with dtype. For a table, use by.")
        if source.compression:
            source = await self._expanded(source.compression)
        elif source.waits_for_continue:
            self._refuse_unseen(format)
        head = await source.peek(media.SNIFF_BYTES)
        if format == "raw":
            media.check_really_raw(head, source.media_type)
            return await self._raw_array()
        if sniffed := compression.of_magic(head):
            source = await self._expanded(sniffed)
            if compression.of_magic(head := await source.peek(media.SNIFF_BYTES)):
                raise Problem("unsupported_format", "The data is compressed twice over. Compress it only once.")
        media.check_not_workbook(head)
        compression.check_not_archive(head)
        declared = format
        format = format or media.format_of_magic(head) or media.format_of_text(await source.peek(_TEXT_SNIFF_BYTES))
        if format == "npy":
            header = await source.peek(npy.header_size(head))
            schema = npy.parse_header(header)
            if schema.records and not (self._options.moves_whole_records and self._answer("npy") in (None, "npy")):
                return await self._table(format)
            source.skip(len(header))
            return self._packed(schema, "npy", len(header))
        names_columns = bool(self._options.computed_names)
        if format == "json" and media.is_json_table(await source.peek(_TEXT_SNIFF_BYTES), names_columns):
            return await self._table(declared or "json or jsonl")
        if format in TABLE_FORMATS or (format == "npz" and self._options.offsets is None):
            return await self._table(format)
        try:
            return await self._encoded(format)
        except Problem as problem:
            if format == "json" and not declared and problem.code == "malformed_input":
                raise Problem(problem.code, f"{problem.detail} {media.IF_CSV}", **problem.fields) from None
            raise

    async def _expanded(self, packing: Compression) -> Source:
        """It takes the source's place."""
        self._held.push(plain := await expand_source(self._resources, self._source, packing, self._spills))
        self._source = ContentSource(plain, media.content_type(self._source.media_type, self._source.charset))
        return self._source

    def _generated(self) -> ArrayInput:
        schema = self._raw.schema(None)
        assert schema is not None, "the options have checked that"
        if self._raw.value_dtype:
            raise Problem("invalid_option", "generate makes one array. Leave out value_dtype.")
        return ArrayInput(self._plan(schema, "npy", "generated"))

    def _refuse_unseen(self, format: FormatName | None) -> None:
        """Reading the body's first byte tells the caller to send it all."""
        size, budgets = self._source.size, self._resources.budgets
        array_reader.check_size(format, size or 0)
        schema = self._raw.schema(size if format == "raw" else None)
        if format and format not in TABLE_FORMATS and schema:
            self._plan(schema, format, "memory" if format in ENCODED_FORMATS else "body").placement(budgets)
        elif size is not None and not self._spills:
            self._check_body(size, format)

    def _check_body(self, size: int, format: str | None) -> None:
        """One that must be held whole."""
        if (required := pages(size)) > (limit := self._arena.limit):
            spill_fits = spill_outlook(self._resources.budgets, size, format, self._options)
            raise out_of_memory("host", required, limit, retryable=False, spill_fits=spill_fits)

    def _plan(self, schema: Schema, format: FormatName, origin: Origin = "memory") -> ArrayPlan:
        dtype, shape, _ = self._raw
        if dtype and (schema.form == "table" or little_endian(schema.columns[0].dtype) != dtype):
            raise Problem("invalid_option", "dtype is not the type that the data declares. Leave it out.")
        if shape and shape != schema.shape:
            raise Problem("invalid_option", f"shape is not the data's own, {schema.shape}. Leave it out.")
        return plan_array(self._options, schema, format, self._accepted, origin)

    async def _raw_array(self) -> ArrayInput:
        if schema := self._raw.schema(self._source.size):
            return self._packed(schema, "raw", 0)
        data = self._held.enter_context(await self._source.read_rest(self._arena))
        schema = self._raw.schema(data.size)
        assert schema is not None
        check_length(schema, data.size)
        return ArrayInput(self._plan(schema, "raw"), data)

    def _packed(self, schema: Schema, format: FormatName, header_bytes: int) -> ArrayInput:
        """The bytes are the columns themselves, so the whole job's room is taken before they are read."""
        source = self._source
        if source.size is not None:
            check_length(schema, source.size - header_bytes)
        if isinstance(source, ContentSource):
            return ArrayInput(self._plan(schema, format, source.origin), *source.rest(), source)
        return ArrayInput(self._plan(schema, format, "body"), unread=source)

    @property
    def _array_options(self) -> ArrayOptions:
        return ArrayOptions(self._raw.dtype, self._options.offsets, self._options.folding)

    async def _encoded(self, format: FormatName) -> ArrayInput:
        source = self._source
        array_reader.check_size(format, source.size or 0)
        if format == "json" and len(small := await source.peek(_INLINE_JSON_BYTES + 1)) <= _INLINE_JSON_BYTES:
            reader = codec.open_reader(format, memoryview(small), self._array_options)
            return ArrayInput(self._plan(reader.schema, format), parsed=reader)
        # The text and its helper are let go before the job is admitted, since the answer may need their memory.
        with await self._read_rest(format) as text:
            return await with_retries(partial(self._decoded, format, text))

    async def _decoded(self, format: FormatName, text: InMemory) -> ArrayInput:
        budgets, span = self._resources.budgets, m.Measure(format, text.offset, text.offset + text.size)
        with ExitStack() as undo:
            async with self._resources.helpers.borrow(text.size, text) as decoder:
                working = (await decoder.ask(span)).size
                self._arena.check_fits(text.size, working)
                opening = m.Open(span, self._array_options, await decoder.allow(working))
                schema = (await decoder.ask(opening)).schema
                assert schema is not None
                plan = self._plan(schema, format)
                if self._request.ticket is None:  # only a plan is wanted
                    return ArrayInput(plan)
                self._arena.check_fits(text.size, working, schema.size)
                placement = plan.placement(budgets)
                try:
                    [lease] = await self._arena.lease(schema.size)
                except Problem as refusal:
                    raise budgets.explained(refusal, plan.demand, placement) from None
                with lease:
                    data = undo.enter_context(InMemory(lease))
                await decoder.ask(m.Fill(lease.offset), lease)
            self._held.push(undo.pop_all())
        return ArrayInput(plan, data)

    async def _read_rest(self, format: str) -> InMemory:
        await await_turn(self._arena, self._source)
        with await self._source.read_rest(self._arena, array_reader.MAX_BYTES if format == "json" else None) as data:
            array_reader.check_size(format, data.size)
            return data.retain()

    async def _table(self, format: FormatName | Literal["json or jsonl"]) -> TableInput:
        self._options.check_for_table()
        data = await self._whole(format)
        if format == "csv" and self._source.media_type == media.FORM and not await _has_line_break(data):
            raise media.lost_line_breaks()
        answer = self._answer("json", "jsonl") if format == "json or jsonl" else self._answer(format)
        options, charset = self._options, self._source.charset
        if (
            charset
            and options.encoding is None
            and not options.lines
            and (format not in FORMATS or FORMATS[format].is_text)
        ):
            options = options.model_copy(update={"encoding": charset})
        if not isinstance(source := self._source, ContentSource):
            return TableInput(data, format, answer, options, self._request.part)
        return table_input(source, format, answer, options)._replace(part=self._request.part)

    def _answer(self, *own: FormatName) -> FormatName | None:
        """None for the data's format, which is one of `own`."""
        best = next(iter(self._accepted), own)
        is_wildcard = isinstance(best, tuple)
        return None if is_wildcard and set(own) <= set(best) else media.answer_formats(self._accepted, own[0])[0]

    async def _whole(self, format: str) -> Content:
        """Where a helper can read it."""
        source = self._source
        array_reader.check_size(format, source.size or 0)
        if isinstance(source, ContentSource):
            await await_turn(self._arena, source)
            return source.rest()[0]
        if not self._spills:
            self._check_body(source.size or 0, format)
        elif file := await spooled_if_large(self._resources, source, self._held):
            return file
        return self._held.enter_context(await self._read_rest(format))


async def _has_line_break(text: Content) -> bool:
    for start in range(0, text.size, _SEARCHED_BYTES):
        piece = await text.read(start, _SEARCHED_BYTES)
        if b"\n" in piece or b"\r" in piece:
            return True
    return False
