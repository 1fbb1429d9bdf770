"""The ways in which a program could run, best first: whole, in place, step by step, in pieces, through disk."""

from collections.abc import Iterator
from mmap import PAGESIZE
from typing import NamedTuple

from gpu.memory.units import GIB
from gpu.planning import Device, algorithm, need
from gpu.program import Program
from gpu.spill.plan import PieceLimits
from gpu.spill.stepwise import Cutting, Stepwise, plan_stepwise
from service.memory.arena import pages
from service.memory.demand import Demand

# All that a sliced scan of generated items takes, however long it is.
_STREAM_BYTES = GIB
# Through disk, an answer stays in memory if it takes at most this share of the budget.
_SMALL_ANSWER_SHARE = 8


class Placement(NamedTuple):
    program: Program
    device_bytes: int
    host_bytes: int
    stepwise: Stepwise | None = None
    disk_bytes: int = 0
    data_on_disk: bool = False
    answer_on_disk: bool = False
    only_reads: bool = False

    @property
    def scratch_on_disk(self) -> bool:
        return self.stepwise is not None and self.stepwise.through_disk

    @property
    def algorithm(self) -> str:
        if self.only_reads:
            return "read"
        return "pieces" if self.stepwise and self.stepwise.has_pieces else algorithm(self.program)


class Placer(NamedTuple):
    device: Device
    device_bytes: int
    host_bytes: int

    def candidates(self, demand: Demand, spill: bool) -> Iterator[Placement]:
        spill = spill and not demand.program.is_empty
        if demand.only_reads:
            for way in (demand._replace(answer_can_be_a_file=False), demand)[: 1 + spill]:
                yield self._through_disk(way)._replace(only_reads=True)
            return
        if not demand.in_files:
            yield from self._without_disk(demand, spill)
        if demand.in_files or spill:
            yield self._through_disk(demand)

    def _without_disk(self, demand: Demand, spill: bool) -> Iterator[Placement]:
        whole, streaming = self._whole(demand, demand.program), min(_STREAM_BYTES, self.device_bytes)
        if demand.streams and whole.device_bytes > streaming:
            yield self._replace(device_bytes=streaming)._in_memory(demand, "if needed")
            return
        yield whole
        if (lean := self._whole(demand, demand.program.leaner)).device_bytes < whole.device_bytes:
            yield lean
        if spill or len(demand.program.steps) > 1:
            yield self._in_memory(demand, "if needed" if spill else "never")

    def _whole(self, demand: Demand, program: Program) -> Placement:
        device = self._with_host(need(program, self.device).device_bytes, demand.host_bytes)
        return Placement(program, device, demand.host_bytes)

    def _in_memory(self, demand: Demand, cutting: Cutting) -> Placement:
        # The scratch hardly depends on the pieces, but the room that it leaves them does.
        program, plan = self._stepwise(demand, demand.host_bytes, cutting)
        if plan.scratch_bytes:
            program, plan = self._stepwise(demand, demand.host_bytes + pages(plan.scratch_bytes), cutting)
        host = demand.host_bytes + pages(plan.scratch_bytes) + pages(plan.room_bytes)
        return Placement(program, self._with_host(plan.need.device_bytes, host), host, plan)

    def _through_disk(self, demand: Demand) -> Placement:
        data_on_disk = demand.origin in ("file", "body")
        answer_on_disk = demand.answer_can_be_a_file and demand.result_bytes > self.host_bytes // _SMALL_ANSWER_SHARE
        answer = demand.result_bytes * answer_on_disk
        held = demand.host_bytes - pages(demand.data_bytes) * data_on_disk - pages(answer)
        held -= pages(demand.second_file_bytes)
        program, plan = self._stepwise(demand, held, "through disk")
        host = held + pages(plan.room_bytes)
        disk = plan.scratch_bytes + demand.data_bytes * (demand.origin == "body")
        disk = max(disk + answer * bool(demand.answer_copies), answer * demand.answer_copies)
        device = self._with_host(plan.need.device_bytes, host)
        return Placement(program, device, host, plan, disk, data_on_disk, answer_on_disk)

    def _stepwise(self, demand: Demand, held_bytes: int, cutting: Cutting) -> tuple[Program, Stepwise]:
        room = self.host_bytes - held_bytes - PAGESIZE
        # A job through disk runs long, so it leaves some memory for others to upload into.
        limits = PieceLimits(self.device_bytes, room * 3 // 4 if cutting == "through disk" else room)
        if self.device.integrated:
            half = (self.device_bytes - held_bytes - PAGESIZE) // 2
            limits = PieceLimits(half, min(half, limits.room_bytes))
        return plan_stepwise(demand.program, self.device, limits, cutting, copies=not demand.streams)

    def _with_host(self, device_bytes: int, host_bytes: int) -> int:
        """On an integrated GPU, the host's copy of the data takes from the same memory."""
        return device_bytes + host_bytes if self.device.integrated else device_bytes
