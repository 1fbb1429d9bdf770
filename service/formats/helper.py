"""The helper process. Decoders can crash, balloon or hold the GIL, so large ones run here."""

import logging
import resource
from contextlib import suppress
from mmap import PAGESIZE, mmap
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpu.channel import ParentChannel
from gpu.child import become_child
from service.errors import Problem, out_of_memory
from service.formats import codec
from service.formats.media import Format
from service.formats.schema import Schema


class _Message(Struct, tag=True):
    pass


class Attach(_Message):
    arena_fd: int


class Measure(_Message):
    format: Format
    start: int
    stop: int


class Open(_Message):
    body: Measure
    dtype: str | None
    offsets: str | None
    allowance: int


class Fill(_Message):
    base: int


class Encode(_Message):
    job: codec.Encoding
    allowance: int


class Done(_Message):
    size: int = 0
    schema: Schema | None = None


class Refused(_Message):
    code: str
    detail: str
    fields: dict[str, Any]


Request = Attach | Measure | Open | Fill | Encode
Reply = Done | Refused


def _limit_growth(allowance: int | None) -> None:
    """RLIMIT_DATA counts private memory only, so the arena is outside it."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = hard
    if allowance is not None:
        soft = int(Path("/proc/self/statm").read_text().split()[5]) * PAGESIZE + allowance
    resource.setrlimit(resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


class _Helper:
    def __init__(self, arena: memoryview) -> None:
        self._arena = arena
        self._reader: codec.Reader | None = None

    def answer(self, request: Request) -> Reply:
        try:
            return self._do(request)
        except Problem as error:
            problem = error
        except MemoryError:
            problem = out_of_memory("host", None, None, retryable=False)
        return Refused(problem.code, problem.detail, problem.fields)

    def _do(self, request: Request) -> Done:
        reader, self._reader = self._reader, None
        if isinstance(request, Fill) and reader:
            reader.fill(self._arena, request.base)
            return Done()
        del reader
        _limit_growth(None)
        if isinstance(request, Measure):
            return Done(codec.reading_bytes(request.format, self._arena[request.start : request.stop]))
        if isinstance(request, Open):
            _limit_growth(request.allowance)
            body = request.body
            self._reader = codec.open_reader(
                body.format, self._arena[body.start : body.stop], request.dtype, request.offsets
            )
            return Done(schema=self._reader.schema)
        assert isinstance(request, Encode)
        _limit_growth(request.allowance)
        return Done(codec.encode(request.job, self._arena))


def main() -> None:
    become_child()
    logging.captureWarnings(True)
    channel = ParentChannel[Request](Request)
    with suppress(ConnectionError):
        attach = channel.receive()
        assert isinstance(attach, Attach)
        helper = _Helper(memoryview(mmap(attach.arena_fd, 0)))
        while True:
            channel.send(helper.answer(channel.receive()))


if __name__ == "__main__":
    main()
