"""Reads and writes a job's places, wherever they are. Files are never mapped, so they add no resident memory."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu import generation
from gpu.errors import FileFault, OutOfMemory
from gpu.places import Generated, Source, Stored


class Storage:
    def __init__(self, arena: mmap, files: Sequence[int]) -> None:
        self._arena = arena
        self._files = files

    def array(self, offset: int, count: int, dtype: str = "|u1") -> NDArray[Any]:
        """A view of the arena."""
        return np.ndarray(count, dtype, self._arena, offset)

    def read(self, source: Source, items: NDArray[Any]) -> None:
        if isinstance(source, Generated):
            generation.fill(items, source)
            return
        target = items.view(np.uint8)
        for offset, size, before in source.runs():
            if source.file is None:
                target[before : before + size] = self.array(offset, size)
            else:
                _read(self._files[source.file], target[before : before + size].data, offset)

    def write(self, target: Stored, items: NDArray[Any], is_final: bool = False) -> None:
        """What `is_final` starts on its way to the disk at once, and so is there by the end of the job."""
        source = items.view(np.uint8)
        for offset, size, before in target.runs():
            if target.file is None:
                self.array(offset, size)[:] = source[before : before + size]
                continue
            _write(self._files[target.file], source[before : before + size].data, offset)
            if is_final:
                os.posix_fadvise(self._files[target.file], offset, size, os.POSIX_FADV_DONTNEED)


@contextmanager
def _faults_reported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutOfMemory("disk", None, None) from None
        raise FileFault(error.strerror) from None


def _read(descriptor: int, view: memoryview, position: int) -> None:
    with _faults_reported():
        while view:
            if not (count := os.preadv(descriptor, [view], position)):
                raise FileFault("a file has been cut short")
            view, position = view[count:], position + count


def _write(descriptor: int, view: memoryview, position: int) -> None:
    with _faults_reported():
        while view:
            count = os.pwrite(descriptor, view, position)
            view, position = view[count:], position + count
