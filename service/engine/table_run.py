"""The API process's end of a table's job: it grants the helper memory, and has the worker run its programs."""

import asyncio
import pickle
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from gpu.places import Extents
from service.core.errors import Problem, out_of_memory
from service.engine.dispatch import Dispatcher
from service.engine.operands import Operands
from service.engine.outputs import Answer
from service.engine.reservation import Reserver, Resources
from service.engine.table_demand import spill_outlook, table_demand
from service.engine.table_memory import TableMemory
from service.formats.joining.parts import Parts
from service.formats.registry import FormatName
from service.formats.schema import array_schema
from service.memory import demand
from service.memory.content import Content, InMemory, OnDisk
from service.operations.options import JobOptions
from service.operations.registry import operation_of
from service.storage.sources import ContentSource
from service.workers import helper_protocol as m
from service.workers.helper_pool import with_retries
from service.workers.queue import QueueTicket


class TableInput(NamedTuple):
    data: Content
    format: FormatName | Literal["json or jsonl"]
    answer_format: FormatName | None  # by default the data's
    options: JobOptions
    part: m.PartContext | None = None
    parts: Parts | None = None  # that the data is made of


def table_input(
    source: ContentSource,
    format: FormatName | Literal["json or jsonl"],
    answer_format: FormatName | None,
    options: JobOptions,
) -> TableInput:
    own = options.model_copy(update={"encoding": None}) if source.is_recoded else options
    return TableInput(source.rest()[0], format, answer_format, own, parts=source.parts)


def _can_never_fit(problem: Problem) -> bool:
    return problem.code == "out_of_memory" and not problem.fields["retryable"]


class TableRun:
    _memory: TableMemory  # of the current try

    def __init__(
        self, resources: Resources, dispatcher: Dispatcher, table: TableInput, ticket: QueueTicket | None
    ) -> None:
        """A plan has no place in the queue."""
        self._resources, self._dispatcher, self._table, self._ticket = resources, dispatcher, table, ticket
        self._operation = operation_of(table.options)
        self._spills = resources.budgets.spills(table.options.spill)
        self._is_all_on_disk = False
        self._own_bytes = table.data.size if isinstance(table.data, InMemory) else 0
        self._algorithm = self._operation.algorithm  # until a program has run. A table with no rows may have none
        self.seconds: dict[str, float] = {}

    async def plan(self) -> demand.Demand:
        options = self._table.options
        whole = self._demand(await self._estimate(options.out_path is not None and not options.parts), self._spills)
        assert whole is not None
        return whole

    async def survey(self) -> m.Surveyed:
        surveyed = await with_retries(partial(self._inspect, "survey", False))
        assert isinstance(surveyed, m.Surveyed)
        return surveyed

    async def outline(self) -> m.Outline:
        outline = await with_retries(partial(self._inspect, "outline", False))
        assert isinstance(outline, m.Outline)
        return outline

    async def join(self, held: ExitStack) -> Answer:
        """The data's parts as one file."""
        return await with_retries(partial(self._answer, None, held, "join"))

    async def answer(self, file: OnDisk | None, held: ExitStack) -> Answer:
        """The answer goes to `file`, if there is one."""
        try:
            return await self._answer_giving_way(file, held)
        except Problem as problem:
            if not _can_never_fit(problem):
                raise
            fields = problem.fields
        # A shortage is met part of the way through, so what would fit comes from an estimate of the whole.
        try:
            estimate = await self._estimate(bool(file))
        except Problem:
            estimate = None
        raise self._explained(fields, estimate)

    async def _answer_giving_way(self, file: OnDisk | None, held: ExitStack) -> Answer:
        """A job that spills starts again with every region on disk, if those in memory left its helper too little."""
        try:
            return await with_retries(partial(self._answer, file, held))
        except Problem as problem:
            if not (self._spills and _can_never_fit(problem) and problem.fields["resource"] == "host"):
                raise
        self._is_all_on_disk = True
        return await with_retries(partial(self._answer, file, held))

    async def _estimate(self, writes_file: bool) -> m.Estimate:
        estimate = await with_retries(partial(self._inspect, "plan", writes_file))
        assert isinstance(estimate, m.Estimate)
        return estimate

    def _new_memory(self) -> TableMemory:
        arena, scratch = self._resources.arena, self._resources.scratch
        self._memory = TableMemory(arena, scratch, self._spills, self._own_bytes, self._is_all_on_disk)
        return self._memory

    async def _inspect(self, goal: m.Goal, writes_file: bool) -> m.FromHelper:
        with self._new_memory():
            return await self._converse(goal, writes_file, None)

    async def _answer(self, file: OnDisk | None, held: ExitStack, goal: m.Goal = "answer") -> Answer:
        with self._new_memory():
            done = await self._converse(goal, bool(file), file)
            assert isinstance(done, m.Answered)
            self.seconds |= done.seconds
            content: Content
            if done.region is None:
                assert file is not None
                await (content := file).settle(done.size)
            else:
                held.push(content := await self._memory.content(done.region, done.size))
            layout = array_schema(done.raw_dtype or "|u1", (done.rows,))
            return Answer(content, done.format, layout, self._algorithm, done.parts, done.lone_header)

    async def _converse(self, goal: m.Goal, writes_file: bool, file: OnDisk | None) -> m.FromHelper:
        table, data = self._table, self._table.data
        message: m.ToHelper = m.TableJob(
            goal=goal,
            module=self._operation.table_module,
            options=pickle.dumps(table.options),
            format=table.format,
            answer_format=table.answer_format,
            offset=data.offset if isinstance(data, InMemory) else None,
            size=data.size,
            writes_file=writes_file,
            budget=self._resources.arena.limit,
            device=self._resources.budgets.device,
            device_bytes=self._resources.budgets.device_bytes,
            part=table.part,
            parts=table.parts,
        )
        files = [place.descriptor for place in (data, file) if isinstance(place, OnDisk)]
        priority = self._ticket.priority if self._ticket else "normal"
        try:
            async with self._resources.helpers.borrow(data.size, self._memory, data, priority=priority) as helper:
                while isinstance(reply := await helper.exchange(message, files), m.Ask):
                    try:
                        message, files = await self._serve(reply)
                    except Problem as problem:
                        message, files = m.Refused.of(problem), []
        finally:
            if isinstance(data, OnDisk) and not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                await data.check_unchanged()
        return reply

    async def _serve(self, ask: m.Ask) -> tuple[m.Granted, list[int]]:
        if isinstance(ask, m.Reserve):
            if isinstance(region := await self._memory.reserve(ask.size), OnDisk):
                return m.Granted(None), [region.descriptor]
            return m.Granted(region.offset), []
        if isinstance(ask, m.Compute):
            return m.Granted(lengths=await self._compute(ask)), []
        if isinstance(ask, m.Allow):
            await self._memory.allow(ask.budget_bytes)
        elif isinstance(ask, m.Shrink):
            self._memory.shrink(ask.region, ask.size)
        else:
            self._check_cells(ask.size)
        return m.Granted(), []

    def _check_cells(self, size: int) -> None:
        if not self._spills:
            self._memory.check(size)
        elif size > self._resources.arena.limit + (room := self._resources.scratch.capacity_bytes):
            raise out_of_memory("disk", size, room, retryable=False)

    async def _compute(self, ask: m.Compute) -> list[int]:
        memory, spill = self._memory, self._table.options.spill
        numbers = sorted({column.file for column in (*ask.sources, *ask.targets) if column.file is not None})
        files = [region.descriptor for number in numbers if isinstance(region := memory.regions[number], OnDisk)]

        def renumbered(column: Extents) -> Extents:
            return column if column.file is None else replace(column, file=numbers.index(column.file))

        sources, targets = map(renumbered, ask.sources), map(renumbered, ask.targets)
        operands, data = Operands(), self._table.data
        operands.sources, operands.targets, operands.files, operands.owners = (
            [*sources],
            [*targets],
            files,
            [memory, data],
        )
        for number, (source, size) in enumerate(zip(ask.sources, ask.program.input_sizes, strict=True)):
            if isinstance(data, InMemory) and data.tag and source.file is None and len(source.extents) == 1:
                start = source.extents[0][0] - data.offset
                if source.size == size and 0 <= start <= data.size - size:
                    operands.allow_caching(number, data.tag, start, size)
        needs = demand.of_program(ask.program, spill, memory.held_bytes, bool(files))
        with ExitStack() as held:
            reserver, placement = Reserver(self._resources, held), self._resources.budgets.check(needs)
            workspace = await reserver.workspace(placement)
            computed = await self._dispatcher.run(self._ticket, reserver, needs, placement, operands, workspace)
        if self._algorithm not in ("pieces", "read"):
            self._algorithm = computed.algorithm
        for stage, spent in computed.seconds.items():
            self.seconds[stage] = self.seconds.get(stage, 0.0) + spent
        return computed.lengths

    def _demand(self, estimate: m.Estimate, spills: bool) -> demand.Demand | None:
        return table_demand(estimate, self._resources.budgets, self._own_bytes, spills)

    def _explained(self, fields: dict[str, Any], estimate: m.Estimate | None) -> Problem:
        budgets, resource, most = self._resources.budgets, fields["resource"], fields["max_items"]
        spill_fits = None
        if estimate is None:
            spill_fits = spill_outlook(budgets, self._table.data.size, self._table.format, self._table.options)
        elif (whole := self._demand(estimate, self._spills)) and (spilled := self._demand(estimate, True)):
            if budgets.fits(budgets.place(whole)):  # the estimate was too low, so it says nothing of what would fit
                spill_fits = fields["spill_fits"] or None
            else:
                most = min(filter(None, [most, budgets.max_items(whole)]), default=0)
                if budgets.fits(budgets.place(spilled)):
                    spill_fits = True
                elif not budgets.fits(budgets.place(spilled.resized(spilled.items // 2))):  # it may be twice too high
                    spill_fits = False
        if self._spills or resource == "disk":
            spill_fits = False
        sizes = fields["required_bytes"], fields["available_bytes"]
        return out_of_memory(resource, *sizes, retryable=False, max_items=most, spill_fits=spill_fits)
