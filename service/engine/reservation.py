"""Takes all the memory and disk that a job's placement needs, together, before its data is read."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple

from service.core.errors import Problem
from service.engine.array_plan import ArrayPlan
from service.memory.admission import without_waiting
from service.memory.arena import Arena, Lease
from service.memory.budgets import Budgets
from service.memory.content import Content, InMemory, OnDisk
from service.memory.placement import Placement
from service.memory.refcount import Held
from service.memory.segments import SegmentPart
from service.storage.scratch import Scratch
from service.workers.helper_pool import HelperPool


class Resources(NamedTuple):
    """What jobs draw on."""

    budgets: Budgets
    arena: Arena
    scratch: Scratch
    helpers: HelperPool


class Workspace(NamedTuple):
    """For a program that runs step by step. Otherwise both are empty."""

    room: Lease
    scratch: Lease | OnDisk


class Reservation(NamedTuple):
    plan: ArrayPlan
    placement: Placement
    data: Content | SegmentPart
    data_start: int  # where the items begin in it
    result: Lease | OnDisk | SegmentPart
    encoded: Lease
    workspace: Workspace


class SharedPlaces(NamedTuple):
    """A caller's memory, which the card can copy from and to in place of the arena."""

    data: SegmentPart | None = None
    result: SegmentPart | None = None


NONE_SHARED = SharedPlaces()


class Reserver:
    def __init__(
        self, resources: Resources, held: ExitStack, answer_file: Callable[[int], Awaitable[OnDisk]] | None = None
    ) -> None:
        self.budgets = resources.budgets
        self._resources = resources
        self._held = held  # the job's memory is released when this closes
        self._answer_file = answer_file
        self._workspace: list[Held] = []

    async def admit(self, plan: ArrayPlan, present: Content | None, start: int, shared: SharedPlaces) -> Reservation:
        """If the job's `data` is not what was `present`, the caller fills it."""
        placement = plan.placement(self.budgets)
        if self.budgets.spills(plan.demand.spill):  # it goes through disk rather than wait
            try:
                with without_waiting():
                    return await self._take(plan, placement, present, start, shared)
            except Problem as refusal:
                if refusal.code != "out_of_memory" or refusal.fields["resource"] != "host":
                    raise
                required, available = refusal.fields["required_bytes"], refusal.fields["available_bytes"]
                placement = self.budgets.leaner(plan.demand, placement, required, available) or placement
        try:
            return await self._take(plan, placement, present, start, shared)
        except Problem as refusal:
            raise self.budgets.explained(refusal, plan.demand, placement) from None

    async def workspace(self, placement: Placement) -> Workspace:
        """In place of any earlier one, for data and results that are where they must be."""
        self.release_workspace()
        room, scratch = await self._leases((), placement)
        return Workspace(room, await self._scratch(placement, scratch))

    async def within_reach(self, placement: Placement, content: Content, size: int) -> Content:
        """A second input, or room to read it into: the worker reads a file only for a job that goes through disk."""
        if isinstance(content, InMemory) or placement.scratch_on_disk:
            return content
        with (await self._resources.arena.lease(size))[0] as lease:
            return self._held.enter_context(InMemory(lease))

    def release_workspace(self) -> None:
        """What only the worker needs."""
        while self._workspace:
            self._workspace.pop().release()

    async def _take(
        self, plan: ArrayPlan, placement: Placement, content: Content | None, start: int, shared: SharedPlaces
    ) -> Reservation:
        # NumPy could be crashed by items that change under it. The card has copies of its own.
        shared = shared if shared is NONE_SHARED or self.budgets.is_whole_on_card(placement) else NONE_SHARED
        present, demand = shared.data or content, plan.demand
        stays = isinstance(present, (InMemory, SegmentPart)) or placement.data_on_disk
        sizes = (
            0 if stays else demand.data_bytes,
            0 if placement.answer_on_disk or shared.result else demand.result_bytes,
        )
        if later := plan.helper_bytes + demand.second_file_bytes * (not placement.scratch_on_disk):
            await self._resources.arena.expect(sum(sizes) + plan.encoded_bytes, later)
        lease, result, encoded, room, scratch = await self._leases((*sizes, plan.encoded_bytes), placement)
        if not stays:
            with lease:
                present, start = InMemory(lease), 0
            self._held.push(present)
        elif present is None:
            present = await self._scratch_file(demand.data_bytes)
        answer: Lease | OnDisk | SegmentPart = shared.result or result
        if self._answer_file and placement.answer_on_disk:
            answer = await self._answer_file(len(plan.header) + plan.program.output_bytes)
        workspace = Workspace(room, await self._scratch(placement, scratch))
        return Reservation(plan, placement, present, start, answer, encoded, workspace)

    async def _leases(self, sizes: tuple[int, ...], placement: Placement) -> list[Lease]:
        """Those of `sizes`, then the room and the scratch."""
        arena, steps = self._resources.arena, placement.stepwise
        sizes += (steps.room_bytes, 0 if steps.through_disk else steps.scratch_bytes) if steps else (0, 0)
        taken = iter(await arena.lease(*filter(None, sizes)))
        leases = [next(taken) if size else arena.nothing for size in sizes]
        for lease in leases[1:-2]:  # the first, if there is one, is the data's, which passes to its content
            if lease.size:
                self._held.push(lease)
        if steps:
            self._workspace += leases[-2:]
            self._held.callback(self.release_workspace)
        return leases

    async def _scratch(self, placement: Placement, lease: Lease) -> Lease | OnDisk:
        steps = placement.stepwise
        is_a_file = steps and steps.through_disk and steps.scratch_bytes
        return await self._scratch_file(steps.scratch_bytes) if steps and is_a_file else lease

    async def _scratch_file(self, size: int) -> OnDisk:
        self._workspace.append(file := await self._resources.scratch.file(size))
        return file
