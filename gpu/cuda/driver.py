"""The CUDA calls that Sortyard makes, each checked. All work goes to the default stream."""

import ctypes
from collections.abc import Callable
from typing import Any

from cupy.cuda import driver, runtime

from gpu.cuda.tuning import Tuning
from gpu.errors import DeviceError

_OUT_OF_MEMORY = 2  # in both the driver's and the runtime's numbering
_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_ARGUMENT_BYTES = 4096


def _call(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        raise (MemoryError if error.status == _OUT_OF_MEMORY else DeviceError)(str(error)) from None


class CudaDriver:
    def __init__(self) -> None:
        _call(runtime.setDevice, 0)
        _call(runtime.free, 0)  # makes the context
        card = _call(runtime.getDeviceProperties, 0)
        self.name: str = card["name"].decode()
        self.integrated = bool(card["integrated"])
        self.tuning = Tuning(
            arch=card["major"] * 10 + card["minor"],
            multiprocessors=card["multiProcessorCount"],
            max_threads=card["maxThreadsPerBlock"],
            max_shared_bytes=card["sharedMemPerBlockOptin"],
        )
        self._arguments = ctypes.create_string_buffer(_ARGUMENT_BYTES)
        self._argument_list = ctypes.c_void_p(ctypes.addressof(self._arguments))

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = _call(runtime.memGetInfo)
        return free, total

    def allocate(self, size: int) -> int:
        return int(_call(runtime.malloc, size))

    def release(self, address: int) -> None:
        _call(runtime.free, address)

    def pin(self, address: int, size: int) -> None:
        _call(runtime.hostRegister, address, size, 0)

    def unpin(self, address: int) -> None:
        _call(runtime.hostUnregister, address)

    def copy_in(self, device: int, host: int, size: int) -> None:
        _call(runtime.memcpyAsync, device, host, size, runtime.memcpyHostToDevice, 0)

    def copy_out(self, host: int, device: int, size: int) -> None:
        _call(runtime.memcpyAsync, host, device, size, runtime.memcpyDeviceToHost, 0)

    def zero(self, device: int, size: int) -> None:
        _call(runtime.memsetAsync, device, 0, size, 0)

    def load(self, image: bytes, names: tuple[str, ...], shared_bytes: int) -> list[int]:
        module = _call(driver.moduleLoadData, image)
        functions = [_call(driver.moduleGetFunction, module, name) for name in names]
        for function in functions:
            _call(driver.funcSetAttribute, function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return functions

    def launch(self, function: int, blocks: int, threads: int, shared_bytes: int, arguments: bytes) -> None:
        self._arguments.raw = arguments
        pointers = ctypes.addressof(self._argument_list)
        _call(driver.launchKernel, function, blocks, 1, 1, threads, 1, 1, shared_bytes, 0, pointers, 0)

    def synchronize(self) -> None:
        _call(runtime.deviceSynchronize)
