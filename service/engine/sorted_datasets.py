"""Spares the sort of a dataset that is known to be in the order asked for."""

from contextlib import suppress
from typing import cast

from gpu.window import Window
from service.core.errors import Problem
from service.engine.array_plan import ArrayPlan
from service.engine.dataset_facts import sorted_by
from service.engine.engine import Engine
from service.engine.inputs import ArrayInput, answer_format
from service.engine.outputs import Answer
from service.engine.request import JobRequest
from service.engine.table_run import TableInput
from service.formats.registry import FormatName
from service.formats.schema import array_schema
from service.formats.text_options import TEXT_OPTIONS
from service.operations.options import JobOptions
from service.operations.sort.options import SortOptions
from service.storage.dataset import Dataset
from service.storage.sources import ContentSource

_CHANGE_THE_KEYS = ("dtype", "shape", "value_dtype", "offsets", "group_by", "within", "lines", "bits", *TEXT_OPTIONS)
_CHANGE_THE_BYTES = ("slice", "columns", "compression", "row_group_rows", "parts", "escape_formulas")


def without_needless_sort(
    engine: Engine, request: JobRequest, found: ArrayInput | TableInput
) -> ArrayInput | TableInput:
    """A dataset that is in the order asked for is only read."""
    options = request.options
    if not isinstance(options, SortOptions) or (dataset := _dataset_of(engine, request)) is None:
        return found
    facts, keys = dataset.facts, sorted_by(options)
    known = (facts.sorted_by or ())[: None if options.key else len(keys)]
    if not (keys and keys == known and facts.keys_keep_their_types and facts.shape):
        return found
    if options.given((*_CHANGE_THE_KEYS, "algorithm")):
        return found
    rows = range(facts.shape[0])
    cut = Window.of(wanted := rows[: options.limit][slice(*options.slice or (None,))]).as_slice
    kept = {name: getattr(options, name) for name in JobOptions.model_fields}
    reading = JobOptions().model_copy(
        update=kept | {"slice": None if wanted == rows else (cut.start, cut.stop, cut.step)}
    )
    if isinstance(found, ArrayInput):
        plan = found.plan
        return found._replace(plan=ArrayPlan(reading, plan.data, plan.format, plan.demand.origin, plan.table_format))
    if answer_format(found) == "parquet" and (found.format != "parquet" or reading.given(_CHANGE_THE_BYTES)):
        return found  # only a sort writes its sorting_columns
    return found._replace(options=reading)


def as_it_lies(engine: Engine, request: JobRequest, source: object, found: ArrayInput | TableInput) -> Answer | None:
    """The dataset itself, if a job that only reads it asks for all of it in its own format."""
    options = found.plan.options if isinstance(found, ArrayInput) else found.options
    if type(options) is not JobOptions or options.given(_CHANGE_THE_BYTES) or not isinstance(source, ContentSource):
        return None
    if (dataset := _dataset_of(engine, request)) is None or not dataset.facts.keys_keep_their_types:
        return None
    layout = found.plan.answer if isinstance(found, ArrayInput) else array_schema("|u1", dataset.facts.shape or ())
    is_same = answer_format(found) == dataset.record.format
    return Answer(source.rest()[0], cast(FormatName, dataset.record.format), layout, "read") if is_same else None


def _dataset_of(engine: Engine, request: JobRequest) -> Dataset | None:
    """An asynchronous job has a copy of its own, and a dataset may have been deleted since it was opened."""
    if request.options.dataset is not None and not request.saved:
        with suppress(Problem):
            return engine.datasets.find(request.tenant.name, request.options.dataset)
    return None
