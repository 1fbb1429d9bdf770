"""What a back end offers, and the choice between the two."""

import logging
import os
from collections.abc import Callable, Sequence
from mmap import mmap
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from gpu.errors import DeviceError
from gpu.memory.allocator import MemorySource
from gpu.places import Source, Stored
from gpu.planning import Device
from gpu.relay import Relay
from gpu.tasks import Task

log = logging.getLogger("sortyard.worker")

Stage = Literal["copy_in", "compute", "copy_out"]


class Run(NamedTuple):
    """One attempt at a task."""

    sources: Sequence[Source]  # of each column, in the arena. They are never changed
    boundaries: int  # the arena offset of ragged rows' boundaries
    targets: Sequence[Stored]
    block: int  # the address of the planned device memory
    step: Callable[[Stage], None]  # called between steps; raises Cancelled
    relay: Relay | None = None  # for a piece of a long scan


class Backend(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def memory(self) -> MemorySource: ...

    def run(self, task: Task, run: Run) -> None:
        """Threads may call this at once, each with a block of its own."""

    def enter_thread(self) -> None:
        """Called by each further thread, before anything else."""

    def probe(self) -> None:
        """Proves that the device still computes, or raises DeviceError."""

    def unpin(self, start: int, stop: int) -> None:
        """Lets go of arena pages that are about to be returned to the system."""


def open_backend(choice: str, arena: mmap, cache_dir: Path, debug_sync: bool) -> Backend:
    # Imported late: CuPy is optional, and the back ends import this module.
    from gpu.cpu.backend import CpuBackend

    if choice == "cpu":
        return CpuBackend(arena)
    # CuPy's import makes a cache folder that we never use, and fails if the home folder is read-only.
    os.environ.setdefault("CUPY_CACHE_DIR", os.path.dirname(__file__))
    try:
        from gpu.cuda.startup import open_cuda

        return open_cuda(arena, cache_dir, debug_sync)
    except (ImportError, DeviceError) as error:
        reason = str(error).strip()
        if isinstance(error, ModuleNotFoundError):
            reason += "; install Sortyard's cu12 or cu13 extra"
        if choice == "cuda":
            raise DeviceError(f"CUDA cannot be used: {reason}") from error
        log.warning("USING THE CPU, which is far slower, because CUDA cannot be used: %s", reason)
        return CpuBackend(arena)
