"""An array's job once its schema is known: the program, the answer, and the room that they take."""

from functools import lru_cache

from msgspec.structs import replace

from gpu.bfloat16 import BFLOAT16
from gpu.memory.units import KIB, ceil_div
from gpu.tasks import Scan
from service.core.errors import Problem
from service.formats import codec
from service.formats.media import Accepted, answer_formats
from service.formats.numpy import npy, records
from service.formats.registry import CSV, ENCODED_FORMATS, TABLE_FORMATS, FormatName, sharing
from service.formats.schema import Schema
from service.memory.arena import pages
from service.memory.budgets import Budgets
from service.memory.demand import Demand, Origin
from service.memory.placement import Placement
from service.operations.axes import axis_of
from service.operations.options import JobOptions
from service.operations.registry import operation_of
from service.operations.second_input import TwoInputOptions

# An answer this small is encoded in less time than a helper takes to be asked.
_INLINE_ANSWER_BYTES = 128 * KIB


class ArrayPlan:
    # `plan_array` gives the same plan to every request of a kind, so its placement is found once.
    _placed: tuple[Budgets, Placement] | None = None

    def __init__(
        self,
        options: JobOptions,
        data: Schema,
        format: FormatName,
        origin: Origin,
        table_format: FormatName | None = None,
    ) -> None:
        """With a `table_format`, the answer is converted to that afterwards."""
        self.options, self.data, self.format, self.table_format = options, data, format, table_format
        program, answer = operation_of(options).plan_array(options, data, format == "raw")
        self.program = program
        self.answer = answer = replace(answer, form="table") if table_format else answer
        self.header = npy.header_of(answer) if format == "npy" else b""
        # Before the results, so that a .npy answer is one piece. Raw answers count it too, so that
        # one plan holds for both.
        self.header_room = pages(len(self.header) or 1)
        self.encoded_bytes = codec.size_bound(format, answer) if format in ENCODED_FORMATS else 0
        self.helper_bytes = codec.writing_bytes(format, answer) if self.encoded_bytes > _INLINE_ANSWER_BYTES else 0
        data_bytes, result_bytes = 0 if origin == "generated" else data.size, self.header_room + program.output_bytes
        is_final = not (self.encoded_bytes or table_format or program.may_leave_gaps)
        is_a_scan = program.is_one_task and isinstance(program.tasks[0], Scan)
        second = options.second if isinstance(options, TwoInputOptions) else None
        second_bytes = second.schema.size if second else 0
        self.demand = Demand(
            program,
            data.count,
            options.spill,
            sum(map(pages, (data_bytes, second_bytes, result_bytes, self.encoded_bytes, self.helper_bytes))),
            self._resized,
            streams=is_a_scan and origin == "generated" and options.slice is not None,
            only_reads=type(options) is JobOptions,
            origin=origin,
            data_bytes=data_bytes,
            second_file_bytes=second_bytes if second and second.is_on_disk else 0,
            result_bytes=result_bytes,
            answer_can_be_a_file=is_final and options.durable is not False,
            answer_copies=0 if options.out_path is not None else 1 + options.store,
        )

    def placement(self, budgets: Budgets) -> Placement:
        """Refuses a job that can never fit."""
        if self._placed and self._placed[0] is budgets:
            return self._placed[1]
        placement = budgets.check(self.demand)
        if not placement.disk_bytes:  # the disk's capacity changes
            self._placed = budgets, placement
        return placement

    def _resized(self, count: int) -> Demand:
        """The same job on about `count` items: in whole rows of the same length, once there is one."""
        options, data, before = self.options, self.data, max(self.data.count, 1)
        shape: tuple[int, ...] = (count,)
        if (axis := axis_of(options, data)) is not None:
            length = max(1, min(count, data.shape[axis]))
            rows, is_last = ceil_div(count, length), axis == len(data.shape) - 1
            shape = (rows, length) if is_last else (length, rows)
            options = options.model_copy(update={"axis": int(is_last)})
        columns = tuple(
            replace(c, words=replace(c.words, total=c.words.total * count // before)) if c.words else c
            for c in data.columns
        )
        if data.records:
            columns = tuple(map(records.with_short_text, columns))
        ragged = data.ragged and replace(data.ragged, rows=ceil_div(data.ragged.rows * count, before))
        resized = replace(data, shape=shape, columns=columns, ragged=ragged)
        return ArrayPlan(options, resized, self.format, self.demand.origin, self.table_format).demand


def plan_array(options: JobOptions, data: Schema, own: FormatName, accepted: Accepted, origin: Origin) -> ArrayPlan:
    """`own` is the data's format."""
    # A table's schema is as large as its caller likes, so it is not kept.
    return (_plan.__wrapped__ if data.form == "table" else _plan)(options, data, own, accepted, origin)


@lru_cache(maxsize=256)
def _plan(options: JobOptions, data: Schema, own: FormatName, accepted: Accepted, origin: Origin) -> ArrayPlan:
    def candidates(usual: FormatName) -> list[FormatName]:
        return [options.result_format] if options.result_format else answer_formats(accepted, usual)

    options.check_for_array(bool(data.records), candidates(own)[0] in sharing(CSV))
    # One .npy file cannot hold two arrays.
    is_pair = "pairs" in (data.form, operation_of(options).plan_array(options, data, False)[1].form)
    carrier: FormatName = "json" if _has_text_or_nulls(data) else "npz" if is_pair else "npy"
    for format in candidates("npz" if own == "npy" and is_pair else own):
        is_a_table = format in TABLE_FORMATS or options.parts is not None  # only a table is cut into parts
        plan = ArrayPlan(options, data, carrier if is_a_table else format, origin, format if is_a_table else None)
        if not (obstacle := _obstacle(format, plan.answer, is_a_table)):
            return plan
    raise Problem("invalid_option", f"The answer cannot be given as {format}: {obstacle}.")


def _has_text_or_nulls(schema: Schema) -> bool:
    return any(column.nullable or column.words for column in schema.columns)


def _obstacle(format: FormatName, answer: Schema, is_a_table: bool) -> str | None:
    if (is_a_table or format not in ("raw", "json")) and BFLOAT16 in answer.dtypes:
        return "it holds bfloat16, which that format lacks. Ask for raw or json"
    if is_a_table:
        is_flat = not answer.ragged and len(answer.shape) < 2
        return None if is_flat else "it is not flat. Give axis=none, or ask for json with no parts"
    if format == "json" or answer.records:
        return None
    if _has_text_or_nulls(answer):
        return "it holds text or nulls. Ask for json"
    if format == "npz":
        names = [part.name for part in (*answer.columns, answer.ragged) if part]
        return "its arrays would have one name. Rename the offsets" if len(set(names)) < len(names) else None
    if answer.ragged:
        return "its rows are ragged. Ask for npz or json"
    return "it has several columns. Ask for npz or json" if len(answer.columns) > 1 and format == "npy" else None
