"""Has the worker run a program, and tries a leaner way if others have taken the device's memory."""

import time
from collections.abc import Awaitable
from typing import NamedTuple

from gpu import messages as m
from gpu.memory.units import GIB, MIB
from gpu.spill.plan import Pieces
from gpu.spill.stepwise import StepwiseWorkspace
from service.core.errors import Problem, flawed, overflowed
from service.core.metrics import Metrics
from service.engine.operands import Operands
from service.engine.request import JobRequest
from service.engine.reservation import Reservation, Reserver, Workspace
from service.formats.schema import type_name
from service.memory.budgets import Budgets
from service.memory.content import OnDisk
from service.memory.demand import Demand
from service.memory.placement import Placement
from service.workers.queue import JobQueue, Load, QueueTicket

# A job gives way if it runs in steps, or has this much in its slots. Those that pass it are far shorter, and take a
# few tenths of a second at most, since nothing passes them in turn.
_LONG_BYTES = 128 * MIB
_SHORTER_BY = 16
_MOST_PASSING_BYTES = {"cuda": 4 * GIB, "cpu": 32 * MIB}


class Computed(NamedTuple):
    algorithm: str
    seconds: dict[str, float]  # by stage
    lengths: list[int]  # of the outputs


class Dispatcher:
    def __init__(self, queue: JobQueue, metrics: Metrics) -> None:
        self._queue = queue
        self._metrics = metrics

    async def run_array(
        self, request: JobRequest, reserver: Reserver, reservation: Reservation, operands: Operands
    ) -> Computed:
        plan = reservation.plan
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
        finished = await self._attempt(ticket, placement, operands, workspace, budgets)
        if isinstance(failure := finished.failure, m.Exhausted) and not placement.scratch_on_disk:
            leaner = budgets.leaner(demand.in_memory(), placement, failure.required, failure.available)
            if leaner and not (leaner.stepwise and operands.shared):
                placement, workspace = leaner, await reserver.workspace(leaner)
                finished = await self._attempt(ticket, placement, operands, workspace, budgets)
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

    def _attempt(
        self, ticket: QueueTicket, placement: Placement, operands: Operands, workspace: Workspace, budgets: Budgets
    ) -> Awaitable[m.Finished]:
        send = self._send_hopefully if operands.cacheable or operands.shared else self._send
        return send(ticket, placement, operands, workspace, budgets)

    async def _send_hopefully(
        self, ticket: QueueTicket, placement: Placement, operands: Operands, workspace: Workspace, budgets: Budgets
    ) -> m.Finished:
        """If the worker misses an input that it was hoped to have, it gets the job again with that."""
        await operands.read(but_for_cached=budgets.may_cache(placement))
        while True:
            finished = await self._send(ticket, placement, operands, workspace, budgets)
            operands.note_cached(finished.cached)
            if not isinstance(finished.failure, m.Missed):
                return finished
            await operands.read(but_for_cached=False)
            await operands.await_shared_input()

    async def _send(
        self, ticket: QueueTicket, placement: Placement, operands: Operands, workspace: Workspace, budgets: Budgets
    ) -> m.Finished:
        job = m.WorkerJob(0, placement.program.encoded, operands.sources, operands.targets, budgets.device_bytes)
        if operands.cacheable or operands.shared:
            operands.tell(job, budgets.may_cache(placement))
        files = operands.files
        if steps := placement.stepwise:
            own = Operands()
            own.files = files = list(files)
            [scratch] = own.places(workspace.scratch, 0, [steps.scratch_bytes])
            job.workspace = StepwiseWorkspace(steps, workspace.room.offset, scratch)
        since, (load, gives_way_to) = time.perf_counter(), _loads(placement, budgets)
        held = *operands.owners, *workspace
        finished = await self._queue.run(ticket, job, files, *held, load=load, gives_way_to=gives_way_to)
        self._metrics.queue_wait.observe({"": max(0.0, time.perf_counter() - since - sum(finished.seconds.values()))})
        return finished


def _loads(placement: Placement, budgets: Budgets) -> tuple[Load | None, Load | None]:
    """The job's own, if it could pass another; and the greatest that may pass it, if it is long."""
    program, steps = placement.program, placement.stepwise
    if steps is None and program.slot_bytes < _LONG_BYTES:
        return (program.slot_bytes, placement.device_bytes), None
    work = program.output_bytes if placement.only_reads else program.slot_bytes
    is_in_steps = steps is not None and not placement.only_reads
    own = None if is_in_steps else (work, placement.device_bytes)
    if not is_in_steps and work < _LONG_BYTES:
        return own, None
    lanes = [way.lane_bytes for way in steps.ways if isinstance(way, Pieces)] if steps else []
    room = max([budgets.device_bytes - placement.device_bytes, *lanes])
    return own, (min(work // _SHORTER_BY, _MOST_PASSING_BYTES[budgets.device.kind]), room)


def _recovery(demand: Demand, placement: Placement) -> str | None:
    """None if it ran as it would with memory to spare."""
    if placement.stepwise is None or placement.only_reads:
        return None if placement.program == demand.program else "quick"
    if placement.scratch_on_disk:
        return "disk"
    return None if demand.streams else "pieces" if placement.stepwise.has_pieces else "steps"


async def _check_source(reservation: Reservation) -> None:
    if isinstance(reservation.data, OnDisk) and reservation.plan.demand.origin == "file":
        await reservation.data.check_unchanged()
