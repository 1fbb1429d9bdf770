from mmap import mmap
from pathlib import Path

from gpu.cuda import cache
from gpu.cuda.backend import CudaBackend
from gpu.cuda.card import Card
from gpu.cuda.compiler import Nvrtc
from gpu.cuda.driver import CudaDriver
from gpu.cuda.units import units
from gpu.errors import DeviceError


def open_cuda(arena: mmap, cache_dir: Path, debug_sync: bool) -> CudaBackend:
    try:
        driver = CudaDriver()
        wanted = units(driver.tuning)
        images = cache.build(wanted, Nvrtc(driver.tuning.arch), cache_dir)
        return CudaBackend(Card(driver, wanted, images, debug_sync), arena)
    except MemoryError as error:
        raise DeviceError(f"the card has no room for a context: {error}") from error
