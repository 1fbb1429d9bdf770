"""Runs a task in this process, whole or in pieces far smaller than any budget would make them."""

import mmap
import os
from contextlib import ExitStack
from tempfile import TemporaryFile

import numpy as np

from gpu.backend import open_backend
from gpu.errors import Overflow
from gpu.executor import Executor
from gpu.messages import Job
from gpu.places import Stored, packed
from gpu.spill import plan
from tests.support import emulator
from tests.support.server import KERNEL_CACHE

QUARTER = 16 << 20


class Bench:
    def __init__(self, backend):
        self._arena = mmap.mmap(-1, 4 * QUARTER)
        if backend == "emulated":
            self.backend = emulator.open_emulated(self._arena, KERNEL_CACHE, False)
        else:
            self.backend = open_backend(backend, self._arena, KERNEL_CACHE, False)
        self._executor = Executor(self.backend, self._arena)

    def run(self, task, columns, edges=None, capacity=None, lanes=3, on_disk=False):
        """The results, or the index of the overflow."""
        data = b"".join(x.tobytes("F" if task.fortran else "C") for x in columns)
        boundaries = b"" if edges is None else edges.astype("i8").tobytes()
        self._arena[: len(data) + len(boundaries)] = data + boundaries
        self._arena[QUARTER : QUARTER + task.output_bytes + 64] = b"\xa5" * (task.output_bytes + 64)
        file, workspace = 0 if on_disk else None, None
        if capacity:
            pieces = plan._sized(task, self.backend.device, lanes, capacity, on_disk)
            workspace = plan.Workspace(pieces, 2 * QUARTER, Stored.at(3 * QUARTER, pieces.scratch_bytes, file))
            fences = 2 * QUARTER + pieces.room_bytes, 3 * QUARTER + pieces.scratch_bytes
            for fence in fences:
                self._arena[fence : fence + 64] = b"\xa5" * 64
        targets = packed(task.result_sizes, QUARTER, file)
        job = Job(0, task, packed(task.column_sizes, 0, file), len(data), targets, 1 << 30, workspace)
        with ExitStack() as stack:
            files = [stack.enter_context(TemporaryFile()).fileno()] if on_disk else []
            if on_disk:
                os.pwrite(files[0], data, 0)
            try:
                self._executor.execute(job, lambda stage: None, files)
            except Overflow as error:
                return error.index
            if on_disk:
                assert os.fstat(files[0]).st_size <= fences[1]
                self._arena[QUARTER : QUARTER + task.output_bytes] = os.pread(files[0], task.output_bytes, QUARTER)
        for fence in (QUARTER + task.output_bytes, *(fences if capacity else ())):
            assert self._arena[fence : fence + 64] == b"\xa5" * 64
        places = zip(task.results, targets, strict=True)
        return [np.ndarray(task.result_shape, dtype, self._arena, at.extents[0][0]).copy() for dtype, at in places]
