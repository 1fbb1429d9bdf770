"""Where a job's answer goes: into the reply, a dataset, or a file under the data root."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from gpu.memory.units import KIB
from service.engine.compressing import compressed
from service.engine.reporting import Stages
from service.engine.request import JobRequest, Reply
from service.engine.reservation import Resources
from service.formats import media
from service.formats.compression import Compression
from service.formats.registry import MEDIA_TYPES, FormatName
from service.formats.schema import Schema
from service.memory.content import Content, InMemory, OnDisk
from service.memory.files import full_disk_reported
from service.memory.refcount import in_thread, opened_in_thread
from service.storage.data_root import Draft
from service.storage.dataset import Dataset, new_record
from service.storage.paths import Paths
from service.storage.sources import RawLayout
from service.storage.store import DatasetStore
from service.workers.helper_protocol import AnswerPart

# An answer this small is copied out, so that nothing is held, or timed, while it is sent.
_COPIED_BYTES = 32 * KIB


class Answer(NamedTuple):
    content: Content
    format: FormatName
    layout: Schema  # only its shape counts, and the types of a raw answer
    algorithm: str
    parts: Sequence[AnswerPart] = ()  # which lie one after another in the content
    lone_header: bool = False  # the first line of a text of one column was guessed to be its header
    shared_bytes: int | None = None  # the worker has put it in the caller's memory, and the content is empty


class Outputs:
    def __init__(
        self, datasets: DatasetStore, paths: Paths, resources: Resources, request: JobRequest, held: ExitStack
    ) -> None:
        self._datasets, self._paths, self._resources = datasets, paths, resources
        self._request, self._options, self._held = request, request.options, held
        self._compression: Compression | None = None  # around the answer's format

    async def check_target(self) -> None:
        if (path := self._options.out_path) is not None:
            await asyncio.to_thread(self._paths.root.check_target, path, self._options.overwrite)

    async def prepare(self) -> None:
        """Comes before the input is opened."""
        await self.check_target()

    def expect(self, format: str) -> None:
        self._compression = self._options.compression_around(format)

    async def compressed(self, answer: Answer, stages: Stages) -> Answer:
        if self._compression is None:
            return answer
        spills = self._resources.budgets.spills(self._options.spill)
        self._held.push(content := await compressed(self._resources, answer.content, self._compression, spills))
        stages.lap("compress")
        return answer._replace(content=content)

    async def out_file(self, size: int = 0) -> Draft | None:
        """For an answer to be written straight to `out_path`."""
        return None if self._options.out_path is None or self._compression else await self._draft(size)

    async def _draft(self, size: int) -> Draft:
        return self._held.enter_context(await opened_in_thread(partial(self._paths.root.draft, self._path, size)))

    async def answer_file(self, size: int) -> OnDisk:
        return await self.out_file(size) or self._held.enter_context(await self._resources.scratch.file(size))

    async def written(self, answer: Answer, stages: Stages) -> Answer:
        """On disk beside `out_path`, where nobody sees it yet."""
        draft = answer.content if isinstance(answer.content, Draft) else await self._draft(answer.content.size)
        if draft is not answer.content:
            await draft.write(answer.content, 0)
            stages.lap("write")
        with full_disk_reported(draft.size):
            await in_thread(partial(os.fsync, draft.descriptor), draft)
        stages.lap("sync")
        return answer._replace(content=draft)

    async def stored(self, answer: Answer) -> Dataset:
        (content, format, layout, *_), request, options = answer, self._request, self._options
        dtypes = [column.dtype for column in layout.columns]
        raw = RawLayout(dtypes[0], layout.shape, *dtypes[1:]) if format == "raw" else RawLayout()
        record = new_record(request.tenant.name, content.size, format, raw, request.dataset_id)
        is_durable = options.durable is not False
        return await self._datasets.keep(record, content, is_durable, options.ttl, self._resources.arena)

    async def deliver(self, answer: Answer, headers: dict[str, str]) -> Reply:
        (content, format, layout, *_), options = answer, self._options
        if format == "raw":
            headers |= media.raw_headers(layout)
        if options.out_path is not None:
            summary = {"path": options.out_path, "bytes": content.size, "format": format, "shape": layout.shape}
            reply = Reply(200, headers | {"content-type": "application/json"}, to_json(summary))
            await self._publish(content, reply)
            return reply
        headers["content-type"] = MEDIA_TYPES[format]
        if self._compression:
            headers["content-encoding"] = self._compression
        elif format == "raw" and (shared := self._request.shared_output):
            if answer.shared_bytes is None and isinstance(content, InMemory) and content.size <= shared.size:
                await shared.write(content)
                answer = answer._replace(shared_bytes=content.size)
            if answer.shared_bytes is not None:
                return Reply(200, headers | {"sortyard-output-bytes": str(answer.shared_bytes)}, b"")
        is_small = isinstance(content, InMemory) and content.size <= _COPIED_BYTES
        return Reply(200, headers, await content.read(0, content.size) if is_small else content)

    async def _publish(self, draft: Content, reply: Reply) -> None:
        assert isinstance(draft, Draft)
        if self._request.before_publishing:
            await self._request.before_publishing(await draft.identity(), reply)
        await in_thread(partial(self._paths.root.publish, self._path, draft, self._options.overwrite), draft)

    @property
    def _path(self) -> str:
        assert self._options.out_path is not None
        return self._options.out_path
