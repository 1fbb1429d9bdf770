"""Finds out what a dataset holds."""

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

# A larger dataset is inspected only if its format says what it holds without being read through.
_READ_THROUGH_BYTES = 8 * MIB
_SELF_DESCRIBING = ("raw", "npy", "arrow", "arrows", "parquet", "csv", "tsv")
_TYPED = ("raw", "npy", "arrow", "arrows", "parquet")


async def inspect_if_cheap(engine: Engine, dataset: Dataset) -> None:
    """A large dataset that is not durable may be only a client's way to send an array, or to fetch one."""
    if dataset.durable or dataset.record.bytes <= _READ_THROUGH_BYTES:
        await inspect(engine, dataset)


async def inspect(engine: Engine, dataset: Dataset) -> None:
    """Nothing is learned from data that cannot be read, or while memory is short."""
    if not dataset.ready or dataset.facts.was_inspected:
        return
    patience, found = current_claim.set(None), dict[str, object]()
    try:
        with ExitStack() as held:
            found = await _look_into(engine, dataset, held)
    except Problem as problem:
        if problem.status > 500 or problem.status == 429:
            return
    finally:
        current_claim.reset(patience)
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
    is_array = isinstance(found, ArrayInput) and not (found.plan.table_format or found.plan.data.records)
    source_format = found.format if isinstance(found, TableInput) else "npy"
    facts = Facts(shape=None if answer.layout.ragged else answer.layout.shape)
    if is_array:
        facts = facts.model_copy(update=_of_array(answer.layout) | {"was_inspected": True})
    keys, is_flat = sorted_by(options), answer.layout.form == "array" and len(facts.shape or ()) == 1
    keeps_keys = all(key.column in options.columns and not key.column.isdecimal() for key in keys if options.columns)
    is_reversed = options.slice is not None and (options.slice[2] or 1) < 0
    if (
        not keys
        or is_reversed
        or not keeps_keys
        or not (is_flat and keys[0].column is None if is_array else keys[0].column)
    ):
        return facts
    is_typed = answer.format in _TYPED and source_format in _TYPED and not options.compression_around(answer.format)
    return facts.model_copy(update={"sorted_by": keys, "keys_keep_their_types": is_typed})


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
