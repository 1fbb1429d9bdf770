"""The memory budgets, and whether a piece of work fits them."""

from bisect import bisect_left
from typing import NamedTuple, Self

from gpu.errors import Resource
from gpu.memory.units import GIB, MIB
from gpu.planning import Device, need
from service.errors import Problem, out_of_memory
from service.settings import Settings
from service.work import Work


class Budgets(NamedTuple):
    device: Device
    device_bytes: int
    host_bytes: int

    @classmethod
    def choose(cls, settings: Settings, device: Device, host_total: int) -> Self:
        # Interpreters, libraries and socket buffers live outside the budgets.
        overhead = GIB if device.kind == "cuda" else 256 * MIB
        usable = max(host_total * 9 // 10 - overhead, host_total // 4)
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
        )

    def device_need(self, work: Work) -> int:
        """On an integrated GPU, the host's copy of the data takes from the same memory."""
        own = need(work.task, self.device).device_bytes
        return own + work.host_bytes if self.device.integrated else own

    def fits(self, work: Work) -> bool:
        return self.device_need(work) <= self.device_bytes and work.host_bytes <= self.host_bytes

    def max_items(self, work: Work) -> int:
        # With a limit, longer rows can need less, so work that is too large is only ever shrunk.
        beyond_reach = max(self.device_bytes, self.host_bytes) + 1 if self.fits(work) else work.data.count
        too_many = bisect_left(range(beyond_reach), True, key=lambda count: not self.fits(work.resized(count)))
        return max(0, too_many - 1)

    def check(self, work: Work) -> None:
        """Refuses work that can never fit."""
        if (required := self.device_need(work)) > self.device_bytes:
            raise out_of_memory("device", required, self.device_bytes, retryable=False, max_items=self.max_items(work))
        if (required := work.host_bytes) > self.host_bytes:
            raise out_of_memory("host", required, self.host_bytes, retryable=False, max_items=self.max_items(work))

    def shortage(self, work: Work, resource: Resource, required: int | None, available: int | None) -> Problem:
        """The 507 for work that the budgets allow, but for which others have left too little."""
        max_items = None
        if available is not None and required is not None:
            # Whichever need was refused must shrink by the bytes that are missing.
            missing = required - available
            if required == need(work.task, self.device).device_bytes:
                max_items = self._replace(device_bytes=self.device_need(work) - missing).max_items(work)
            else:
                max_items = self._replace(host_bytes=work.host_bytes - missing).max_items(work)
        return out_of_memory(resource, required, available, retryable=True, max_items=max_items)
