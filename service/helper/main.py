"""The helper process. Decoders can crash, balloon or hold the GIL, so large ones run here."""

import gc
import logging
import resource
from contextlib import suppress
from functools import cached_property
from mmap import mmap
from typing import TYPE_CHECKING

from gpu.channel import SPIN_SECONDS, ParentChannel
from gpu.child import become_child
from service.core.errors import Problem, out_of_memory
from service.formats import codec
from service.helper import own_memory
from service.workers import helper_protocol as m

if TYPE_CHECKING:
    from service.helper.session import Sessions

# After less than this, there is too little to gain from a collection.
_WORTH_COLLECTING = 8 << 20


class _Helper:
    def __init__(self, arena: memoryview, channel: ParentChannel[m.ToHelper]) -> None:
        self._arena = arena
        self._channel = channel
        self._reader: codec.ArrayReader | None = None
        self._resident = own_memory.resident()

    def answer(self, request: m.ToHelper) -> m.FromHelper:
        outcome: m.Done | m.Refused | m.TableOutcome | m.TransferOutcome
        try:
            outcome = self._do(request)
        except Problem as problem:
            outcome = m.Refused.of(problem)
        except MemoryError:
            outcome = m.Refused.of(out_of_memory("host", None, None, retryable=False))
        if self._reader:
            return outcome
        own_memory.limit(None)
        if own_memory.resident() - self._resident > _WORTH_COLLECTING or isinstance(outcome, m.Refused):
            gc.collect()
            if isinstance(request, m.TableJob | m.Transfer):
                self._tables.return_freed()
            own_memory.return_freed()
        return m.Idle(outcome, own_memory.resident() - self._resident)

    def _do(self, request: m.ToHelper) -> m.Done | m.TableOutcome | m.TransferOutcome:
        reader, self._reader = self._reader, None
        if isinstance(request, m.Fill) and reader:
            reader.fill(self._arena, request.base)
            return m.Done()
        if isinstance(request, m.TableJob):
            files = self._channel.receive_files((request.offset is None) + request.has_answer_file)
            return self._tables.run(request, files, self._ask)
        if isinstance(request, m.Transfer):
            is_in_file = isinstance(place := getattr(request, "data", None), m.Place) and place.offset is None
            return self._tables.transfer(request, self._channel.receive_files(is_in_file), self._ask)
        if isinstance(request, m.Measure):
            return m.Done(codec.reading_bytes(request.format, self._arena[request.start : request.stop]))
        assert isinstance(request, m.Open | m.Encode)
        own_memory.limit(own_memory.address_space() + request.allowance)
        if isinstance(request, m.Encode):
            return m.Done(codec.encode(request.job, self._arena))
        body = request.body
        self._reader = codec.open_reader(body.format, self._arena[body.start : body.stop], request.options)
        return m.Done(schema=self._reader.schema)

    @cached_property
    def _tables(self) -> "Sessions":
        from service.helper.session import Sessions  # late, since pyarrow is slow to load

        sessions = Sessions(self._arena)
        gc.freeze()
        self._resident = own_memory.resident()
        return sessions

    def _ask(self, ask: m.Ask | m.Sent) -> tuple[m.Granted, int | None]:
        self._channel.send(ask)
        reply = self._channel.receive(SPIN_SECONDS)
        if isinstance(reply, m.Refused):
            raise reply.problem()
        assert isinstance(reply, m.Granted)
        return reply, self._channel.receive_files(1)[0] if reply.offset is None else None


def main() -> None:
    become_child()
    logging.captureWarnings(True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the whole arena
    channel = ParentChannel[m.ToHelper](m.ToHelper)
    with suppress(ConnectionError):
        attach = channel.receive()
        assert isinstance(attach, m.Attach)
        helper = _Helper(memoryview(mmap(attach.arena_fd, 0)), channel)
        while True:
            channel.send(helper.answer(channel.receive()))


if __name__ == "__main__":
    main()
