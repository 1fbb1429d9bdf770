"""The two ends of a job: the body, a dataset or a file in; the response, a dataset or a file out."""

import asyncio
from contextlib import ExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gpu.memory.units import KIB
from service.admission import Admission
from service.body import Body, headers_of
from service.content import Content, InMemory, OnDisk
from service.formats import media
from service.formats.schema import Schema
from service.holding import in_thread, opened_in_thread
from service.intake import Intake
from service.options import Options, SortOptions
from service.responses import ContentResponse, created
from service.runtime import Runtime
from service.sources import RawLayout, Source, Stored
from service.storage.data_root import Draft
from service.storage.dataset import new_record

# An answer this small is copied out, so that nothing is held, or timed, while it is sent.
_COPIED_BYTES = 32 * KIB


class Endpoints:
    def __init__(self, runtime: Runtime, request: Request, options: Options, held: ExitStack) -> None:
        self._runtime = runtime
        self._request = request
        self._options = options
        self._held = held
        self.admission = Admission(runtime, held, self._answer_file)
        value_dtype = options.value_dtype if isinstance(options, SortOptions) else None
        self.raw_layout = RawLayout(options.dtype, options.shape, value_dtype)

    async def check_target(self) -> None:
        if (path := self._options.out_path) is not None:
            await asyncio.to_thread(self._runtime.data_root.check_target, path, self._options.overwrite)

    async def intake(self, body: Body) -> Intake:
        runtime, options, raw, held = self._runtime, self._options, self.raw_layout, self._held
        source: Source = body
        if options.dataset is not None:
            await body.check_empty("dataset")
            dataset = runtime.datasets.find(self._request.scope["owner"], options.dataset)
            content = await runtime.datasets.content(dataset)
            held.callback(content.release)
            source = Stored(content, dataset.media_type)
            stored = dataset.raw_layout
            if raw.dtype in (None, stored.dtype):
                raw = RawLayout(stored.dtype, raw.shape or stored.shape, raw.value_dtype or stored.value_dtype)
        elif options.path is not None:
            await body.check_empty("path")
            file = held.enter_context(await opened_in_thread(partial(runtime.data_root.open, options.path)))
            format = media.format_of_name(options.path)
            source = Stored(file, media.MEDIA_TYPES[format] if format else "")
        elif options.generate:
            await body.check_empty("generate")
        return Intake(runtime, options, self._accepted(), source, raw, held, self.admission)

    async def out_file(self) -> OnDisk | None:
        """For an answer of unknown size to be written straight to `out_path`."""
        return None if self._options.out_path is None else await self._draft(self._options.out_path, 0)

    async def deliver(self, answer: Content, format: media.Format, layout: Schema, headers: dict[str, str]) -> Response:
        """Of the `layout`, only the shape counts, and the types of a raw answer."""
        runtime, options = self._runtime, self._options
        if options.store:
            dtypes = [column.dtype for column in layout.columns]
            raw = RawLayout(dtypes[0], layout.shape, *dtypes[1:]) if format == "raw" else RawLayout()
            record = new_record(self._request.scope["owner"], answer.size, format, raw)
            dataset = await runtime.datasets.keep(
                record, answer, options.durable is not False, options.ttl, runtime.arena
            )
            return created(self._request, dataset.describe(), headers)
        if format == "raw":
            headers |= media.raw_headers(layout)
        if options.out_path is not None:
            await self._publish(options.out_path, answer)
            summary = {"path": options.out_path, "bytes": answer.size, "format": format, "shape": layout.shape}
            return JSONResponse(summary, headers=headers)
        headers["content-type"] = media.MEDIA_TYPES[format]
        if isinstance(answer, InMemory) and answer.size <= _COPIED_BYTES:
            return Response(bytes(answer.view), headers=headers)
        return ContentResponse(answer, headers, runtime.settings.upload_timeout)

    def _accepted(self) -> media.Accepted:
        path = self._options.out_path
        if path is not None and self._options.format is None and (format := media.format_of_name(path)):
            return (format,)
        return media.accepted_formats(headers_of(self._request).get("accept", ""))

    async def _answer_file(self, size: int) -> OnDisk:
        if (path := self._options.out_path) is None:
            return self._held.enter_context(await self._runtime.scratch.file(size))
        return await self._draft(path, size)

    async def _draft(self, path: str, size: int) -> Draft:
        return self._held.enter_context(await opened_in_thread(partial(self._runtime.data_root.draft, path, size)))

    async def _publish(self, path: str, answer: Content) -> None:
        if not isinstance(draft := answer, Draft):
            draft = await self._draft(path, answer.size)
            await draft.write(answer, 0)
        await in_thread(partial(self._runtime.data_root.publish, path, draft, self._options.overwrite), draft)
