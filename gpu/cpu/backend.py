import platform
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import mmap

import numpy as np

from gpu.cpu import implementations
from gpu.errors import Resource
from gpu.memory.host import HostMemory
from gpu.memory.units import MIB
from gpu.planning import Device
from gpu.run import Lengths, Run
from gpu.storage import Storage
from gpu.tasks import Copy, Task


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
        self._storage = Storage(arena)
        self.memory = WorkingMemory()
        name = f"NumPy {np.__version__} on {platform.machine()}"
        self.device = Device("cpu", name, self.memory.host.total_bytes())

    def run(self, task: Task | Copy, run: Run) -> Lengths:
        assert not isinstance(task, Copy), "NumPy works on the arena itself"
        return implementations.run(task, run, self._storage)

    @contextmanager
    def slot_memory(self, block: int, size: int) -> Iterator[int]:
        memory = np.empty(size, np.uint8)
        yield memory.ctypes.data

    def enter_thread(self) -> None:
        """NumPy works in any thread."""

    def probe(self) -> None:
        """A process that runs has a working processor."""

    def pin(self, start: int, stop: int) -> None:
        """NumPy needs no pins."""

    def unpin(self, start: int, stop: int) -> None:
        """Nothing is pinned."""
