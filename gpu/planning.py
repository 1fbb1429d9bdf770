"""How much device memory a task takes. Needs no device, so the API process plans by itself."""

from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from gpu.cpu import footprint
from gpu.cuda import layout
from gpu.cuda.tuning import Tuning
from gpu.memory.units import MIB, round_up
from gpu.tasks import Sort, Task

# The driver hands out device memory in pages of this size.
_DEVICE_PAGE = 2 * MIB
# Pinned host pages get page-table entries on the card: 8 bytes for 4 KiB, here doubled.
_HOST_BYTES_PER_TABLE_BYTE = 256


class Device(Struct, frozen=True, cache_hash=True):
    """The size model that a worker reports when it is ready."""

    kind: Literal["cuda", "cpu"]
    name: str
    memory_bytes: int  # the most that jobs could ever have
    integrated: bool = False  # a GPU that uses the host's memory
    tuning: Tuning | None = None


class Need(NamedTuple):
    block_bytes: int  # the one allocation that holds all the job's buffers and scratch
    device_bytes: int  # what it costs the device


@lru_cache(maxsize=4096)
def need(task: Task, device: Device) -> Need:
    if task.full_count == 0:
        return Need(0, 0)
    return cost(block_bytes(task, device), task.input_bytes + task.output_bytes, device)


def block_bytes(task: Task, device: Device) -> int:
    return footprint.working_bytes(task) if device.tuning is None else layout.of(task, device.tuning).size


def cost(size: int, host_bytes: int, device: Device) -> Need:
    """Of a block that is copied to and from this much of the arena."""
    if device.tuning is None:
        return Need(size, size)
    block = round_up(size, _DEVICE_PAGE)
    return Need(block, block + round_up(host_bytes // _HOST_BYTES_PER_TABLE_BYTE + 1, _DEVICE_PAGE))


def algorithm(task: Task) -> str:
    if isinstance(task, Sort):
        return "quick" if task.in_place else "select" if task.selects else "radix"
    return "scan"
