"""What a back end offers."""

from contextlib import AbstractContextManager
from typing import Protocol

from gpu.memory.allocator import MemorySource
from gpu.planning import Device
from gpu.run import Lengths, Run
from gpu.tasks import Copy, Task


class Backend(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def memory(self) -> MemorySource: ...

    def run(self, task: Task | Copy, run: Run) -> Lengths:
        """Threads may call this at once, each with a block of its own."""

    def slot_memory(self, block: int, size: int) -> AbstractContextManager[int]:
        """The address of the first `size` bytes of a block, where a program keeps its slots."""

    def enter_thread(self) -> None:
        """Called by each further thread, before anything else."""

    def probe(self) -> None:
        """Proves that the device still computes, or raises DeviceError."""

    def pin(self, start: int, stop: int) -> None:
        """Readies arena pages for copies, which would else do so themselves."""

    def unpin(self, start: int, stop: int) -> None:
        """Lets go of arena pages that are about to be returned to the system."""
