"""NVRTC, called directly: CuPy's own compiler flushes float32 subnormals to zero."""

from cupy.cuda import nvrtc

from gpu.cuda.units import SOURCE_DIR, Unit
from gpu.errors import DeviceError


class Nvrtc:
    def __init__(self, arch: int) -> None:
        try:
            major, minor = nvrtc.getVersion()
        except Exception as error:  # CuPy's loader has no exception type of its own
            raise DeviceError(f"NVRTC cannot be loaded: {error}") from error
        self._arch = arch
        self.identity = f"nvrtc{major}.{minor}-sm_{arch}"

    def compile(self, unit: Unit) -> bytes:
        options = [f"--gpu-architecture=sm_{self._arch}", "--std=c++17", f"--include-path={SOURCE_DIR}"]
        options += ["--device-as-default-execution-space"]  # for generic lambdas
        options += [f"-D{name}={value}" for name, value in unit.macros.items()]
        program = nvrtc.createProgram((SOURCE_DIR / unit.source).read_text(), unit.source, [], [])
        try:
            nvrtc.compileProgram(program, options)
            return bytes(nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError as error:
            raise DeviceError(f"{unit.source} does not compile: {nvrtc.getProgramLog(program)}") from error
        finally:
            nvrtc.destroyProgram(program)
