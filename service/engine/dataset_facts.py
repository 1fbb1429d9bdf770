"""Finds out what a dataset holds."""

import asyncio
from contextlib import ExitStack

from gpu.memory.units import MIB
from service.core.errors import Problem
from service.engine.engine import Engine
from service.engine.inputs import ArrayInput, Inspector
from service.engine.opening import open_source
from service.engine.outputs import Answer
from service.engine.request import JobRequest
from service.engine.table_run import TableInput, TableRun
from service.formats import compression, media
from service.formats.schema import Schema, type_name
from service.memory.admission import current_claim
from service.operations.options import JobOptions
from service.operations.sort.options import SortOptions
from service.storage.dataset import Dataset
from service.storage.facts import Facts, SortedBy

_PATIENCE_SECONDS = 5.0
# A larger dataset is inspected only if its format says what it holds without being read through.
_READ_THROUGH_BYTES = 8 * MIB
_SELF_DESCRIBING = ("raw", "npy", "arrow", "arrows", "parquet", "csv", "tsv")
_TYPED_TABLES = ({"arrow", "arrows"}, {"parquet"})


async def inspect_if_cheap(engine: Engine, dataset: Dataset) -> None:
    """A large dataset that is not durable may be only a client's way to send an array, or to fetch one."""
    if dataset.durable or dataset.record.bytes <= _READ_THROUGH_BYTES:
        await inspect(engine, dataset)


async def inspect(engine: Engine, dataset: Dataset) -> None:
    """It goes on by itself if it takes long, as when a large file must first be checked after a restart."""
    if not dataset.ready or dataset.facts.was_inspected:
        return
    if dataset.inspection is None or dataset.inspection.done():
        dataset.inspection = asyncio.create_task(_inspect(engine, dataset))
    await asyncio.wait([dataset.inspection], timeout=_PATIENCE_SECONDS)


async def _inspect(engine: Engine, dataset: Dataset) -> None:
    """Nothing is learned from data that cannot be read, and it is tried again later if memory is short."""
    current_claim.set(None)
    found: dict[str, object] = {}
    try:
        with ExitStack() as held:
            found = await _look_into(engine, dataset, held)
    except Problem as problem:
        if problem.status >= 500 or problem.status == 429:
            return
    await engine.datasets.note(dataset, dataset.facts.model_copy(update=found | {"was_inspected": True}))


async def _look_into(engine: Engine, dataset: Dataset, held: ExitStack) -> dict[str, object]:
    record = dataset.record
    request = JobRequest(JobOptions(dataset=record.id), engine.tenants[record.owner], "", "", None)
    source, raw = await open_source(engine, request, held)
    head = await source.peek(media.SNIFF_BYTES)
    format = record.format or media.format_of_magic(head) or media.format_of_text(head)
    is_packed = format != "raw" and compression.of_magic(head)
    if record.bytes > _READ_THROUGH_BYTES and (is_packed or format not in _SELF_DESCRIBING):
        return {}
    found = await Inspector(engine.resources, request, source, raw, held).inspect()
    if isinstance(found, ArrayInput):
        return _of_array(found.plan.data)
    outline = await TableRun(engine.resources, engine.dispatcher, found, None).outline()
    return {"columns": tuple(outline.names)} | ({} if outline.rows is None else {"shape": (outline.rows,)})


def _of_array(schema: Schema) -> dict[str, object]:
    column = schema.columns[0]
    return {
        "shape": None if schema.ragged else schema.shape,
        "dtype": None if column.words else type_name(column.dtype),
    }


def facts_of_answer(options: JobOptions, found: ArrayInput | TableInput, answer: Answer) -> Facts:
    is_reversed = options.slice is not None and (options.slice[2] or 1) < 0
    keys, layout = () if is_reversed else sorted_by(options), answer.layout
    if isinstance(found, ArrayInput) and not (found.plan.table_format or found.plan.data.records):
        facts = Facts.model_validate(_of_array(layout) | {"was_inspected": True})
        is_sorted = layout.form == "array" and len(facts.shape or ()) == 1
        is_typed = answer.format in ("raw", "npy") and layout.dtypes[0][0] != ">"
    else:
        facts = Facts(shape=layout.shape)
        is_sorted = all(_is_kept(key.column, options.columns) for key in keys)
        is_typed = isinstance(found, TableInput) and any({found.format, answer.format} <= kin for kin in _TYPED_TABLES)
    if not (keys and is_sorted):
        return facts
    is_typed = is_typed and not options.compression_around(answer.format)
    return facts.model_copy(update={"sorted_by": keys, "keys_keep_their_types": is_typed})


def _is_kept(key: str | None, columns: tuple[str, ...]) -> bool:
    """A number may be a position, which means another column once some are left out."""
    return key is not None and (not columns or (key in columns and not key.isdecimal()))


def sorted_by(options: JobOptions) -> tuple[SortedBy, ...]:
    """Nothing, unless the answer is the data itself in one order."""
    if not isinstance(options, SortOptions) or options.output != "values":
        return ()
    if options.given(("group_by", "within", "bits")):
        return ()
    keys = ((name, options.key_at(place)) for place, name in enumerate(options.by or [None]))
    return tuple(
        SortedBy(
            column=name,
            order="desc" if key.descending else "asc",
            nulls="first" if key.nulls_first else "last",
            key=options.key,
        )
        for name, key in keys
    )
