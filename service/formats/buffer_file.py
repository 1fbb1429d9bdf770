"""A file over a piece of the arena, for libraries that want one."""

import io
from typing import Any


class BufferFile(io.RawIOBase):
    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._view))[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        # The base class allocates `size` bytes first, and a damaged file can ask for any number.
        piece = self._view[self._position :]
        data = bytes(piece if size < 0 else piece[:size])
        self._position += len(data)
        return data

    def write(self, data: Any) -> int:
        size = len(data)
        self._view[self._position : self._position + size] = data
        self._position += size
        return size
