"""A request once its data's schema is known: the task, the answer, and the room that they take."""

from functools import lru_cache
from mmap import PAGESIZE

from msgspec.structs import replace

from gpu.memory.units import KIB
from gpu.tasks import Task
from service.arena import pages
from service.errors import Problem
from service.formats import codec
from service.formats.media import Accepted, Format
from service.formats.schema import Schema
from service.options import Options, SortOptions
from service.scan_task import scan_task
from service.sort_task import sort_task

# Before the results, so that a .npy answer is one piece. Raw answers count it too, so that
# one plan holds for both.
HEADER_ROOM = PAGESIZE
# An answer this small is encoded in less time than a helper takes to be asked.
_INLINE_ANSWER_BYTES = 128 * KIB


class Work:
    def __init__(self, task: Task, data: Schema, answer: Schema, format: Format) -> None:
        self.task = task
        self.data = data
        self.answer = answer
        self.format = format
        self.result_bytes = HEADER_ROOM + task.output_bytes
        self.encoded_bytes = codec.size_bound(format, answer) if format in codec.ENCODED_FORMATS else 0
        self.helper_bytes = codec.writing_bytes(format, answer) if self.encoded_bytes > _INLINE_ANSWER_BYTES else 0
        self.host_bytes = sum(map(pages, (data.size, self.result_bytes, self.encoded_bytes, self.helper_bytes)))

    def resized(self, count: int) -> "Work":
        """The same work on a flat array or table of another length."""
        shape, before = (count,), max(self.data.count, 1)

        def resize(schema: Schema) -> Schema:
            columns = [
                replace(c, words=replace(c.words, total=c.words.total * count // before)) if c.words else c
                for c in schema.columns
            ]
            return replace(schema, shape=shape, columns=tuple(columns))

        return Work(replace(self.task, shape=shape), resize(self.data), resize(self.answer), self.format)


def prepare(options: Options, data: Schema, source_format: Format, accepted: Accepted) -> Work:
    # A table's schema is as large as its caller likes, so it is not kept.
    return (_prepare.__wrapped__ if data.form == "table" else _prepare)(options, data, source_format, accepted)


@lru_cache(maxsize=256)
def _prepare(options: Options, data: Schema, source_format: Format, accepted: Accepted) -> Work:
    _check_axis(options.axis, data)
    # One .npy file cannot hold two arrays.
    is_pair = isinstance(options, SortOptions) and options.output == "both"
    usual = "npz" if source_format == "npy" and is_pair else source_format
    candidates = [options.format] if options.format else [name or usual for name in accepted] or [usual]
    for format in candidates:
        task: Task
        if isinstance(options, SortOptions):
            task, answer = sort_task(options, data, raw_answer=format == "raw")
        else:
            task, answer = scan_task(options, data)
        if not (obstacle := _obstacle(format, answer)):
            return Work(task, data, answer, format)
    raise Problem("invalid_option", f"The answer cannot be given as {format}: {obstacle}.")


def _check_axis(axis: int | None, data: Schema) -> None:
    rank = len(data.shape)
    if axis is None and data.form == "table":
        raise Problem("invalid_option", "axis is for arrays, and the data is a table. Leave it out.")
    if axis is not None and not -rank <= axis < rank:
        raise Problem("invalid_option", f"The data has {rank} axes, so no axis {axis}. Choose one, or axis=none.")
    if axis is not None and rank > 1:
        raise Problem("invalid_option", "An array with several axes can only be flattened. Give axis=none.")


def _obstacle(format: Format, answer: Schema) -> str | None:
    if format == "json":
        return None
    if any(column.nullable or column.words for column in answer.columns):
        return "it holds text or nulls. Ask for json"
    if format == "npz":
        unfit = any("\0" in column.name or len(column.name) > 1024 for column in answer.columns)
        return "a zip file cannot hold its column names. Ask for json" if unfit else None
    if len(answer.columns) > 1 and (format == "npy" or answer.form == "table"):
        return "it has several columns. Ask for npz or json"
    return None
