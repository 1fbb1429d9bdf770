import sys
from contextlib import nullcontext
from itertools import count
from mmap import mmap

from gpu.cuda import implementations
from gpu.cuda.card import Card, Driver
from gpu.cuda.pinning import PinnedArena
from gpu.errors import DeviceError, Resource
from gpu.memory.host import HostMemory
from gpu.memory.units import GIB, HEADROOM, MIB
from gpu.planning import Device
from gpu.run import Lengths, Run
from gpu.tasks import Copy, Task

# The driver's own bookkeeping moves by a few pages, and the largest planned job should still fit.
_DRIFT = 16 * MIB


class CardMemory:
    resource: Resource = "device"
    keep_bytes = sys.maxsize

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._host = HostMemory()
        self.allocate = driver.allocate
        self.release = driver.release

    def free_bytes(self) -> int:
        free, total = self._driver.memory_info()
        # An integrated GPU's driver counts page cache as used, though the kernel gives it up on demand.
        return min(total, self._host.free_bytes()) if self._driver.integrated else free

    def capacity_bytes(self) -> int:
        """What jobs can have once other processes let go: all but our context."""
        free, total = self._driver.memory_info()
        capacity = max(free, total - min(GIB, total // 4))
        if self._driver.integrated:
            capacity = min(capacity, self._host.total_bytes())
        return max(0, capacity - HEADROOM - _DRIFT)


class CudaBackend:
    def __init__(self, card: Card, arena: mmap) -> None:
        driver = card.driver
        self._card = card
        self.arena = PinnedArena(driver, arena)
        self._probe_word = driver.allocate(8)  # taken now, so that a full card can be probed
        self._probes = count(1)
        self.probe()
        self.memory = CardMemory(driver)
        self.device = Device("cuda", driver.name, self.memory.capacity_bytes(), driver.integrated, card.tuning)

    def run(self, task: Task | Copy, run: Run) -> Lengths:
        # Every call is checked by its own return code, so an old error cannot make one a no-op.
        # A fault in earlier asynchronous work shows here, before the job touches anything.
        self._card.driver.synchronize()
        try:
            return implementations.run(task, run, self._card, self.arena)
        finally:
            # No copy may still be under way when the arena is handed to another request.
            self._card.driver.synchronize()

    def slot_memory(self, block: int, size: int) -> nullcontext[int]:
        return nullcontext(block)

    def enter_thread(self) -> None:
        self._card.driver.enter_thread()

    def probe(self) -> None:
        word = next(self._probes)
        self._card.launch("echo", 1, self._probe_word, word, threads=1)
        if self._card.read_words(self._probe_word, 1) != [word]:
            raise DeviceError("the card gave a wrong answer to a probe")

    def pin(self, start: int, stop: int) -> None:
        self.arena.pin(start, stop)

    def unpin(self, start: int, stop: int) -> None:
        self.arena.unpin(start, stop)
