"""Opens a job's source: the request's body, a dataset, files under the data root, or objects."""

from contextlib import ExitStack, suppress
from functools import partial

from service.core.errors import Problem
from service.engine.engine import Engine
from service.engine.fetching import Fetcher
from service.engine.parts import open_parts
from service.engine.request import JobRequest
from service.formats import compression, media
from service.formats.registry import MEDIA_TYPES
from service.memory.arena import Lease
from service.memory.content import Content, InMemory, OnDisk
from service.memory.refcount import opened_in_thread
from service.operations.options import JobOptions
from service.storage.dataset import Dataset
from service.storage.object_roots import is_object
from service.storage.sources import ContentSource, RawLayout, SegmentSource, Source, check_empty


def raw_layout(options: JobOptions, dataset: Dataset | None = None) -> RawLayout:
    """A dataset's own fills in what the options leave out."""
    raw = RawLayout(options.dtype, options.shape, getattr(options, "value_dtype", None))
    if dataset is None or raw.dtype not in (None, (stored := dataset.raw_layout).dtype):
        return raw
    return RawLayout(stored.dtype, raw.shape or stored.shape, raw.value_dtype or stored.value_dtype)


async def check_source(engine: Engine, request: JobRequest) -> None:
    await check_no_body(request)
    if request.options.path is not None:
        await engine.paths.list_parts(request.options.paths)


async def check_no_body(request: JobRequest) -> None:
    """If an option names the source."""
    if request.body and (option := request.options.source_option):
        await check_empty(request.body, option)


async def open_source(engine: Engine, request: JobRequest, held: ExitStack) -> tuple[Source, RawLayout]:
    options, datasets = request.options, engine.datasets
    if request.saved:
        return request.saved
    if request.shared_input and request.body:
        await check_empty(request.body, "Shared memory")
        return SegmentSource(request.shared_input), raw_layout(options)
    if request.body and not options.source_option:
        return request.body, raw_layout(options)
    await check_no_body(request)
    if options.dataset is not None:
        dataset = datasets.find(request.tenant.name, options.dataset)
        held.push(content := await datasets.content(dataset))
        return ContentSource(content, dataset.media_type), raw_layout(options, dataset)
    if options.path is None:
        return ContentSource(InMemory(Lease(engine.arena, 0)), ""), raw_layout(options)
    return await _open_paths(engine, request, held), raw_layout(options)


async def _open_paths(engine: Engine, request: JobRequest, held: ExitStack) -> ContentSource:
    options, (first, *others) = request.options, request.options.paths
    if not (others or is_object(first)):
        with suppress(Problem):  # the listing says why, unless it is a folder or a glob
            return _named(await open_file(engine, first, held), first)
    if not (listing := await engine.paths.list_parts(options.paths)).is_one_file:
        return await open_parts(engine, listing, options, request.ticket, held)
    [part] = listing.parts
    if is_object(part.path):
        return _named(await Fetcher(engine.resources, engine.paths, options.spill, held).as_it_is(part), part.path)
    return _named(await open_file(engine, part.path, held), part.path)


async def open_file(engine: Engine, path: str, held: ExitStack) -> OnDisk:
    return held.enter_context(await opened_in_thread(partial(engine.paths.root.open, path)))


def _named(file: Content, path: str) -> ContentSource:
    format = media.format_of_name(path)
    # Raw bytes are never sniffed, so only a name such as x.bin.gz can say that they are compressed.
    declared = compression.of_name(path) if format == "raw" else None
    return ContentSource(file, MEDIA_TYPES[format] if format else "", declared)
