"""The memory that a request would take, with nothing computed."""

from contextlib import ExitStack

from pydantic import BaseModel

from service.core.errors import Problem
from service.engine.array_plan import plan_array
from service.engine.engine import Engine
from service.engine.inputs import ArrayInput, Inspector
from service.engine.opening import open_source, raw_layout
from service.engine.request import JobRequest
from service.engine.second_input import with_second_input
from service.engine.sorted_datasets import without_needless_sort
from service.engine.table_run import TableRun
from service.memory.demand import Demand


class Plan(BaseModel):
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    algorithm: str
    fits: bool
    max_items: int


async def plan(engine: Engine, request: JobRequest) -> Plan:
    if request.options.cluster:
        raise Problem("invalid_option", "There are no plans for the cluster. Leave out cluster, and plan one part.")
    with ExitStack() as held:
        request = await with_second_input(engine, request, held)
    budgets, demand = engine.resources.budgets, await _demand(engine, request)
    placement = budgets.place(demand)
    return Plan(
        device_bytes=placement.device_bytes,
        host_bytes=placement.host_bytes,
        disk_bytes=placement.disk_bytes,
        algorithm=placement.algorithm,
        fits=budgets.fits(placement),
        max_items=budgets.max_items(demand),
    )


async def _demand(engine: Engine, request: JobRequest) -> Demand:
    if request.options.source_option:
        with ExitStack() as held:
            source, raw = await open_source(engine, request, held)
            found = await Inspector(engine.resources, request, source, raw, held).inspect()
            if isinstance(found, ArrayInput):
                found = without_needless_sort(engine, request, found)
            if isinstance(found, ArrayInput):
                return found.plan.demand
            return await TableRun(engine.resources, engine.dispatcher, found, None).plan()
    if schema := raw_layout(request.options).schema(None):
        return plan_array(request.options, schema, "raw", (), "body").demand
    raise Problem("invalid_option", "A plan needs to know the data. Give dtype and shape, or dataset, or path.")
