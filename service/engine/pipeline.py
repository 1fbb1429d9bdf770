"""One job on this machine, from end to end: admit, receive, queue, compute, answer."""

from contextlib import ExitStack

from service.core.errors import Problem
from service.engine.array_operands import gather_operands, shared_places
from service.engine.dataset_facts import facts_of_answer, inspect_if_cheap
from service.engine.encoding import as_verdict, encode
from service.engine.engine import Engine
from service.engine.folder_outputs import FolderOutputs
from service.engine.inputs import ArrayInput, Inspector, answer_format
from service.engine.object_outputs import ObjectOutputs
from service.engine.opening import check_source, open_source
from service.engine.outputs import Answer, Outputs
from service.engine.parts import naming_the_part
from service.engine.reporting import Stages
from service.engine.request import JobRequest, Reply, dataset_reply
from service.engine.reservation import Reserver
from service.engine.second_input import check_second_input, with_second_input
from service.engine.sorted_datasets import as_it_lies, without_needless_sort
from service.engine.table_run import TableInput, TableRun
from service.storage.object_roots import is_object


class Pipeline:
    _input: ArrayInput | TableInput
    _answer: Answer

    def __init__(self, engine: Engine, request: JobRequest, held: ExitStack) -> None:
        self._engine, self._request, self._held = engine, request, held
        options = request.options
        outputs = FolderOutputs if options.parts else ObjectOutputs if is_object(options.out_path) else Outputs
        self._outputs = outputs(engine.datasets, engine.paths, engine.resources, request, held)
        self._reserver = Reserver(engine.resources, held, self._outputs.answer_file)
        self._stages = Stages()

    async def check(self) -> None:
        await self._outputs.check_target()
        await check_source(self._engine, self._request)
        check_second_input(self._engine, self._request)

    async def compute(self) -> Answer:
        await self._outputs.prepare()
        try:
            return await self._compute()
        except Problem as problem:
            named = await naming_the_part(self._engine, self._request.options, self._request.ticket, problem)
            raise named from problem.__cause__  # which the log shows
        finally:
            self._engine.arena.expect_no_more()

    async def _compute(self) -> Answer:
        engine, request = self._engine, self._request
        self._request = request = await with_second_input(engine, request, self._held)
        source, raw = await open_source(engine, request, self._held)
        found = await Inspector(engine.resources, request, source, raw, self._held).inspect()
        self._outputs.expect(answer_format(found))
        answer = None
        if request.options.dataset is not None:
            found = without_needless_sort(engine, request, found)
            answer = as_it_lies(engine, request, source, found)
        self._input = found
        if answer is None:
            answer = await (self._run_array(found) if isinstance(found, ArrayInput) else self._run_table(found))
        if request.options.answers_verdict:
            answer = await as_verdict(engine.arena, answer, self._held)
        self._answer = await self._outputs.compressed(answer, self._stages)
        return self._answer

    async def deliver(self) -> Reply:
        if self._request.options.out_path is not None:
            self._answer = await self._outputs.written(self._answer, self._stages)
        device = self._engine.resources.budgets.device.kind
        headers = self._stages.report(self._engine.metrics, device, self._answer.algorithm)
        if self._answer.lone_header:
            headers["sortyard-first-line"] = "header"
        if not self._request.options.store:
            return await self._outputs.deliver(self._answer, headers)
        dataset = await self._outputs.stored(self._answer)
        await self._engine.datasets.note(dataset, facts_of_answer(self._request.options, self._input, self._answer))
        await inspect_if_cheap(self._engine, dataset)
        return dataset_reply(dataset.describe(), self._request.root_path, headers)

    async def _run_array(self, array: ArrayInput) -> Answer:
        request, reserver = self._request, self._reserver
        reservation = await reserver.admit(array.plan, array.content, array.start, shared_places(request, array.plan))
        operands = await gather_operands(request, reserver, reservation, array)
        await self._received()
        computed = await self._engine.dispatcher.run_array(request, reserver, reservation, operands)
        self._stages.lap("queue", computed.seconds)
        answer = await encode(self._engine.resources, reservation, computed, self._held)
        self._stages.lap("encode")
        if conversion := array.conversion(answer.content):
            return (await self._through_helper(conversion))._replace(algorithm=answer.algorithm)
        return answer

    async def _run_table(self, table: TableInput) -> Answer:
        await self._received()
        return await self._through_helper(table)

    async def _through_helper(self, table: TableInput) -> Answer:
        """A helper leads a table's job, and comes back for memory and for the worker as it goes."""
        run = TableRun(self._engine.resources, self._engine.dispatcher, table, self._request.ticket)
        answer = await run.answer(await self._outputs.out_file(), self._held)
        self._stages.lap("table", run.seconds)
        return answer

    async def _received(self) -> None:
        if self._request.once_admitted:
            await self._request.once_admitted()
        self._stages.lap("receive")
