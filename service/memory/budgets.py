"""The memory budgets, and whether a job fits them."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Self

from gpu.errors import Resource
from gpu.generation import MOST_ITEMS
from gpu.memory.units import GIB, MIB
from gpu.planning import Device
from gpu.tasks import Scan
from service.core.errors import Problem, out_of_memory
from service.core.settings import Settings
from service.memory.demand import Demand
from service.memory.placement import Placement, Placer


def _usable(host_total: int, overhead: int) -> int:
    """Interpreters, libraries and socket buffers live outside the budgets."""
    return max(host_total * 9 // 10 - overhead, host_total // 4)


def worker_host_bytes(host_total: int) -> int:
    """The default host budget of a cluster's worker, which has Dask besides."""
    return _usable(host_total, 2 * GIB)


class Budgets(NamedTuple):
    device: Device
    device_bytes: int
    host_bytes: int
    disk_capacity: Callable[[], int]
    spill: bool  # for jobs that do not say

    @classmethod
    def choose(cls, settings: Settings, device: Device, host_total: int, disk_capacity: Callable[[], int]) -> Self:
        usable = _usable(host_total, GIB if device.kind == "cuda" else 256 * MIB)
        device_default = device.memory_bytes
        host_default = usable
        if device.kind == "cpu":
            device_default = host_default = usable // 2
        elif device.integrated:
            device_default = min(device_default, usable)
        return cls(
            device,
            min(settings.device_memory_limit or device_default, device.memory_bytes),
            min(settings.host_memory_limit or host_default, host_total),
            disk_capacity,
            settings.spill,
        )

    def spills(self, asked: bool | None) -> bool:
        return self.spill if asked is None else asked

    def is_whole_on_card(self, placement: Placement) -> bool:
        return self.device.kind == "cuda" and placement.stepwise is None

    def may_cache(self, placement: Placement) -> bool:
        """An integrated GPU would hold the same bytes twice in the same memory."""
        return self.is_whole_on_card(placement) and not self.device.integrated

    def fits(self, placement: Placement) -> bool:
        in_memory = placement.device_bytes <= self.device_bytes and placement.host_bytes <= self.host_bytes
        return in_memory and (not placement.disk_bytes or placement.disk_bytes <= self.disk_capacity())

    def place(self, demand: Demand, spill: bool | None = None) -> Placement:
        """The best way that fits, or else the leanest."""
        placer = Placer(self.device, self.device_bytes, self.host_bytes)
        for placement in placer.candidates(demand, self.spills(demand.spill) if spill is None else spill):
            if self.fits(placement):
                break
        return placement

    def max_items(self, demand: Demand) -> int:
        def too_many(count: int) -> bool:
            return not self.fits(self.place(demand.resized(count)))

        # With a limit, longer rows can need less, so a job that is too large is only ever shrunk.
        beyond_reach = demand.items
        if self.fits(self.place(demand)):
            beyond_reach = max(self.device_bytes, self.host_bytes) + 1
            if self.spills(demand.spill) or demand.streams:
                beyond_reach = MOST_ITEMS + 1
        return max(0, bisect_left(range(beyond_reach), True, key=too_many) - 1)

    def check(self, demand: Demand) -> Placement:
        """Refuses a job that can never fit."""
        if self.fits(placement := self.place(demand)):
            return placement
        needs: list[tuple[Resource, int, int]] = [
            ("device", placement.device_bytes, self.device_bytes),
            ("host", placement.host_bytes, self.host_bytes),
            ("disk", placement.disk_bytes, self.disk_capacity()),
        ]
        raise self.refusal(demand, *next(need for need in needs if need[1] > need[2]))

    def refusal(self, demand: Demand, resource: Resource, required: int | None, available: int | None) -> Problem:
        """The 507 for a job that can never fit."""
        spill_fits, most = self.fits(self.place(demand, spill=True)), self.max_items(demand)
        return out_of_memory(resource, required, available, retryable=False, max_items=most, spill_fits=spill_fits)

    def leaner(
        self, demand: Demand, refused: Placement, required: int | None, available: int | None
    ) -> Placement | None:
        """Another way to the same answer, in what others have left."""
        left = self._left(refused, required, available)
        return left and left._instead_of(refused, demand, None)

    def shortage(
        self, demand: Demand, refused: Placement, resource: Resource, required: int | None, available: int | None
    ) -> Problem:
        """The 507 for a job that the budgets allow, but for which others have left too little."""
        if resource == "disk" or (left := self._left(refused, required, available)) is None:
            return out_of_memory(resource, required, available, retryable=resource != "disk")
        spill_fits = not self.spills(demand.spill) and left._instead_of(refused, demand, True) is not None
        return out_of_memory(
            resource, required, available, retryable=True, max_items=left.max_items(demand), spill_fits=spill_fits
        )

    def explained(self, refusal: Problem, demand: Demand, placement: Placement) -> Problem:
        """Adds what would fit to the arena's own 507."""
        if refusal.code != "out_of_memory" or refusal.fields["resource"] != "host":
            return refusal
        required, available = refusal.fields["required_bytes"], refusal.fields["available_bytes"]
        return self.shortage(demand, placement, "host", required, available)

    def _instead_of(self, refused: Placement, demand: Demand, spill: bool | None) -> Placement | None:
        placement = self.place(demand, spill)
        return placement if self.fits(placement) and _float_cuts(placement) == _float_cuts(refused) else None

    def _left(self, refused: Placement, required: int | None, available: int | None) -> Self | None:
        """Whichever need was refused must shrink by the bytes that are missing."""
        if available is None or required is None:
            return None
        if required == refused.device_bytes - refused.host_bytes * self.device.integrated:
            return self._replace(device_bytes=refused.device_bytes - (required - available))
        return self._replace(host_bytes=refused.host_bytes - (required - available))


def _float_cuts(placement: Placement) -> list[object]:
    """A float total's last bits depend on where it is cut, and must not depend on what else is running."""
    return [
        placement.stepwise.ways[number] if placement.stepwise else "whole"
        for number, task in enumerate(placement.program.tasks)
        if isinstance(task, Scan) and task.op in ("sum", "prod") and task.out_dtype[1] == "f"
    ]
