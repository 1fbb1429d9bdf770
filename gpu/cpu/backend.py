import platform
from mmap import mmap

import numpy as np

from gpu.backend import Run
from gpu.cpu.columns import outputs
from gpu.cpu.scan import scan
from gpu.cpu.sort import sort
from gpu.errors import Resource
from gpu.memory.host import HostMemory
from gpu.memory.units import MIB
from gpu.planning import Device
from gpu.tasks import Sort, Task


class WorkingMemory:
    """NumPy allocates for itself, so a block is only the checked right to that many bytes."""

    resource: Resource = "host"
    keep_bytes = 8 * MIB  # spares small jobs the look at /proc

    def __init__(self) -> None:
        self.host = HostMemory()

    def free_bytes(self) -> int:
        return self.host.free_bytes()

    def allocate(self, size: int) -> int:
        return 0

    def release(self, address: int) -> None:
        """NumPy has freed it already."""


class CpuBackend:
    def __init__(self, arena: mmap) -> None:
        self._arena = arena
        self.memory = WorkingMemory()
        name = f"NumPy {np.__version__} on {platform.machine()}"
        self.device = Device("cpu", name, self.memory.host.total_bytes())

    def run(self, task: Task, run: Run) -> None:
        arena = self._arena
        with np.errstate(all="ignore"), outputs(task, run, arena) as results:  # infinities and NaNs are answers here
            if isinstance(task, Sort):
                sort(task, run, arena, results)
            else:
                scan(task, run, arena, results)

    def enter_thread(self) -> None:
        """NumPy works in any thread."""

    def probe(self) -> None:
        """A process that runs has a working processor."""

    def unpin(self, start: int, stop: int) -> None:
        """Nothing is pinned."""
