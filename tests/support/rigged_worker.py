"""The real worker loop over a real back end, which goes wrong when a test says so."""

import ctypes
import os
import resource
import time

from msgspec.structs import replace

from gpu import worker
from gpu.errors import DeviceError
from tests.support import emulator, faults

BACKEND = os.environ.get("TEST_BACKEND")


def failing(call):
    def maybe_fail(*args):
        if faults.strikes("allocation"):
            raise MemoryError("planted")
        return call(*args)

    return maybe_fail


class Rigged:
    def __init__(self, real):
        self._real = real
        self._broken = False
        self.device, self.memory, self.pin, self.unpin = real.device, real.memory, real.pin, real.unpin
        self.enter_thread, self.slot_memory = real.enter_thread, real.slot_memory
        self._free_bytes = self.memory.free_bytes
        self.memory.free_bytes = self._squeezed_free_bytes
        self.memory.allocate = failing(self.memory.allocate)
        if os.environ.get("TEST_NO_BLOCK_CACHE"):
            self.memory.keep_bytes = 0
        if BACKEND != "cpu":
            driver = real._card.driver
            driver.pin, driver.copy_in = failing(driver.pin), failing(driver.copy_in)
        if os.environ.get("TEST_INTEGRATED"):
            real._card.driver.integrated = True
            self.device = replace(self.device, integrated=True)
            self.memory._host.free_bytes = self._squeezed_host_bytes

    def _squeezed_free_bytes(self):
        fault = faults.take("little_free")
        return fault["free"] if fault else self._free_bytes()

    def _squeezed_host_bytes(self):
        fault = faults.take("little_host_free")
        return fault["free"] if fault else 1 << 40

    def _poison(self):
        if BACKEND == "cuda":
            self._real._card.launch("echo", 1, 8, 1, threads=1)  # a store to address 8, left unchecked
        else:
            self._broken = True

    def run(self, task, run):
        if faults.take("abort"):
            os.abort()
        if faults.take("hang"):
            time.sleep(600)
        if faults.take("illegal_address"):
            self._poison()
        if faults.take("poisoned_allocation"):
            self._poison()
            raise MemoryError("what a broken context may well report")
        if faults.take("unchecked_error"):
            cuda = ctypes.CDLL("libcuda.so.1")
            assert cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 50)) != 0
            assert cuda.cuLaunchKernel(None, 0, 0, 0, 0, 0, 0, 0, None, None, None) != 0
        while faults.is_armed("busy"):
            run.enter("compute")
            time.sleep(0.01)
        if self._broken:
            raise DeviceError("an illegal memory access was encountered")
        return self._real.run(task, run._replace(enter=failing(run.enter)) if BACKEND == "cpu" else run)

    def probe(self):
        if faults.take("idle_death"):
            self._poison()
        if self._broken:
            raise DeviceError("an illegal memory access was encountered")
        self._real.probe()


def limit_blocks(threads):
    """The real card then reports this limit, and refuses larger blocks."""
    from gpu.cuda import driver

    properties, launch = driver.runtime.getDeviceProperties, driver.CudaDriver.launch
    driver.runtime.getDeviceProperties = lambda number: properties(number) | {"maxThreadsPerBlock": threads}

    def checked_launch(self, function, blocks, block_threads, *rest):
        assert block_threads <= threads
        launch(self, function, blocks, block_threads, *rest)

    driver.CudaDriver.launch = checked_launch


def open_rigged(choice, arena, cache_dir, debug_sync):
    while faults.is_armed("slow_start"):
        time.sleep(0.01)
    if faults.is_armed("no_start"):
        raise DeviceError("the card has fallen off the bus")
    if threads := os.environ.get("TEST_MAX_THREADS"):
        limit_blocks(int(threads))
    if BACKEND == "emulated":
        return Rigged(emulator.open_emulated(arena, cache_dir, debug_sync))
    return Rigged(worker.open_backend(choice, arena, cache_dir, debug_sync))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker.main(open_rigged)
