"""Has the worker run a program, and tries a leaner way if others have taken the device's memory."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from gpu import messages as m
from gpu.places import Extents, Generated, Source, packed
from gpu.spill.stepwise import StepwiseWorkspace
from service.core.errors import Problem, flawed, overflowed
from service.core.metrics import Metrics
from service.engine.request import JobRequest
from service.engine.reservation import Reservation, Reserver, Workspace
from service.formats.schema import type_name
from service.memory.arena import Lease
from service.memory.content import InMemory, OnDisk
from service.memory.demand import Demand
from service.memory.placement import Placement
from service.memory.refcount import Held
from service.workers.queue import JobQueue, QueueTicket


class Operands(NamedTuple):
    """Where a program's inputs and outputs are."""

    sources: list[Source]
    targets: list[Extents]
    files: list[int]  # the descriptors that those number
    owners: Sequence[Held]  # what must stay while the worker may touch it


class Computed(NamedTuple):
    algorithm: str
    seconds: dict[str, float]  # by stage
    lengths: list[int]  # of the outputs


class Dispatcher:
    def __init__(self, queue: JobQueue, metrics: Metrics) -> None:
        self._queue = queue
        self._metrics = metrics

    async def run_array(self, request: JobRequest, reserver: Reserver, reservation: Reservation) -> Computed:
        plan, program, options, files = reservation.plan, reservation.placement.program, request.options, list[int]()
        sources: list[Source] = [
            *packed(program.input_sizes, *_locate(reservation.data, reservation.data_start, files))
        ]
        if options.generate:
            sources = [Generated(options.generate, plan.data.dtypes[0], options.seed or 0)]
        owners: list[Held] = [reservation.data, reservation.result]
        if request.second:
            size = program.input_sizes[-1]
            content, start = await reserver.within_reach(reservation.placement, *request.second, size)
            sources[program.inputs - 1 :], owners = packed([size], *_locate(content, start, files)), [*owners, content]
        header_bytes = len(plan.header) if isinstance(reservation.result, OnDisk) else plan.header_room
        targets = packed(program.output_sizes, *_locate(reservation.result, header_bytes, files))
        operands = Operands(sources, targets, files, owners)
        try:
            computed = await self.run(
                request.ticket, reserver, plan.demand, reservation.placement, operands, reservation.workspace
            )
        except Problem:
            await _check_source(reservation)  # which may be the real cause
            raise
        await _check_source(reservation)
        reserver.release_workspace()
        return computed

    async def run(
        self,
        ticket: QueueTicket | None,
        reserver: Reserver,
        demand: Demand,
        placement: Placement,
        operands: Operands,
        workspace: Workspace,
    ) -> Computed:
        assert ticket is not None, "a plan computes nothing"
        budgets = reserver.budgets
        finished = await self._attempt(ticket, placement, operands, workspace, budgets.device_bytes)
        if isinstance(failure := finished.failure, m.Exhausted) and not placement.scratch_on_disk:
            leaner = budgets.leaner(demand.in_memory(), placement, failure.required, failure.available)
            if leaner:
                placement, workspace = leaner, await reserver.workspace(leaner)
                finished = await self._attempt(ticket, placement, operands, workspace, budgets.device_bytes)
        if isinstance(failure := finished.failure, m.Exhausted):
            raise budgets.shortage(demand, placement, failure.resource, failure.required, failure.available)
        if isinstance(failure, m.Overflowed):
            raise overflowed(failure.index, type_name(demand.program.tasks[failure.step].writes[0].dtype))
        if isinstance(failure, m.Flawed):
            raise flawed(failure.flaw, failure.index)
        if isinstance(failure, m.FileFailed):
            raise Problem("internal", f"A file of the job failed: {failure.reason}. Check the server's disks.")
        assert failure is None, "only a job that nobody waits for is abandoned"
        if finished.retried:
            self._metrics.recoveries.labels("retry").inc()
        if recovery := _recovery(demand, placement):
            self._metrics.recoveries.labels(recovery).inc()
        return Computed(placement.algorithm, finished.seconds, finished.lengths)

    async def _attempt(
        self, ticket: QueueTicket, placement: Placement, operands: Operands, workspace: Workspace, limit: int
    ) -> m.Finished:
        job, files = (
            m.WorkerJob(0, placement.program.encoded, operands.sources, operands.targets, limit),
            list(operands.files),
        )
        if steps := placement.stepwise:
            start, file = _locate(workspace.scratch, 0, files)
            job.workspace = StepwiseWorkspace(
                steps, workspace.room.offset, Extents.at(start, steps.scratch_bytes, file)
            )
        since = time.perf_counter()
        finished = await self._queue.run(ticket, job, files, *operands.owners, *workspace)
        self._metrics.queue_wait.observe({"": max(0.0, time.perf_counter() - since - sum(finished.seconds.values()))})
        return finished


def _recovery(demand: Demand, placement: Placement) -> str | None:
    """None if it ran as it would with memory to spare."""
    if placement.stepwise is None:
        return None if placement.program == demand.program else "quick"
    if placement.scratch_on_disk:
        return "disk"
    return None if demand.streams else "pieces" if placement.stepwise.has_pieces else "steps"


def _locate(holder: Lease | InMemory | OnDisk, start: int, files: list[int]) -> tuple[int, int | None]:
    """An offset, and the number of the file that this adds to `files`."""
    if not isinstance(holder, OnDisk):
        return holder.offset + start, None
    files.append(holder.descriptor)
    return start, len(files) - 1


async def _check_source(reservation: Reservation) -> None:
    if isinstance(reservation.data, OnDisk) and reservation.plan.demand.origin == "file":
        await reservation.data.check_unchanged()
