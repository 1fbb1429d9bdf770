"""One job whose array and answer go through shared memory. The copies here overlap those to and from the card."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sortyard._bulk import MIB, Transfer
from sortyard._errors import Error
from sortyard._query import Query
from sortyard._segments import ATTEMPTS, DELIVERED, FILLED, Segment, Segments
from sortyard._wire import RAW, Answer, Payload, new_body

Bytes = NDArray[np.uint8]

_STEP = 8 * MIB
_MOST_THREADS = 16
_PAGE = 4096
# The job is sent once the rest of its input will be there before a card that copies so fast could want it.
_CARD_BYTES_PER_SECOND = 50e9
_POLL_SECONDS = 0.0005


class SharedCall:
    def __init__(self, transfer: Transfer, segments: Segments, path: str, query: Query) -> None:
        self._transfer, self._segments, self._path, self._query = transfer, segments, path, query
        self._headers: dict[str, str] = {}
        self._borrowed: list[Segment] = []

    def run(self, items: Bytes | None, out: Bytes | None, answer_bytes: int) -> Answer | None:
        """None if the server has no memory to share. With no `answer_bytes`, the answer comes through the socket."""
        try:
            try:
                source = None if items is None else self._place("sortyard-input", items, items.size)
                target = self._place("sortyard-output", out, answer_bytes) if answer_bytes else None
            except Error as error:
                if error.status in (429, 507):
                    return None
                raise
            answer = self._exchange(items, source, out, target, answer_bytes)
            while self._borrowed:
                self._segments.give_back(self._borrowed.pop())
            return answer
        finally:
            for segment in self._borrowed:  # the server may still be writing there
                segment.close()

    def _place(self, header: str, array: Bytes | None, size: int) -> Segment | None:
        """The segment to copy through, unless the array is in one already."""
        if array is not None and (found := self._segments.holding(array)):
            self._headers[header] = f"{found[0].attached()} {found[1]} {size}"
            return None
        self._borrowed.append(segment := self._segments.borrow(size))
        segment.counters[FILLED] = segment.counters[DELIVERED] = segment.counters[ATTEMPTS] = 0
        self._headers[header] = f"{segment.attached()} 0 {size} overlap"
        return segment

    def _exchange(
        self, items: Bytes | None, source: Segment | None, out: Bytes | None, target: Segment | None, size: int
    ) -> Answer:
        with ExitStack() as stack:
            threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
            self._pool = stack.enter_context(ThreadPoolExecutor(threads, "sortyard"))
            self._caller = stack.enter_context(ThreadPoolExecutor(1, "sortyard"))
            stack.callback(self._transfer.cancel)  # or an interrupted call would wait for its job
            call = self._send() if source is None or items is None else self._fill_and_send(items, source)
            if target:
                out = self._drain(call, target, new_body(size) if out is None else out, is_fresh=out is None)
            answer = call.result()
        if out is not None and "sortyard-output-bytes" in answer.headers:
            answer.body = out[: int(answer.headers["sortyard-output-bytes"])]
        return answer

    def _send(self) -> Future[Answer]:
        arguments = self._path, self._query, Payload([], RAW), True, self._headers, None
        return self._caller.submit(self._transfer.post, *arguments)

    def _copies(self, target: Bytes, source: Bytes, start: int, stop: int) -> list[Future[Any]]:
        parts = (slice(at, min(at + _STEP, stop)) for at in range(start, stop, _STEP))
        return [self._pool.submit(np.copyto, target[part], source[part]) for part in parts]

    def _fill_and_send(self, items: Bytes, source: Segment) -> Future[Answer]:
        call, since = None, time.perf_counter()
        for number, copy in enumerate(self._copies(source.items(), items, 0, items.size), 1):
            copy.result()
            source.counters[FILLED] = filled = min(number * _STEP, items.size)
            seconds_left = (time.perf_counter() - since) * (items.size - filled) / filled
            if call is None and seconds_left <= items.size / _CARD_BYTES_PER_SECOND:
                call = self._send()
        return call or self._send()

    def _drain(self, call: Future[Answer], target: Segment, out: Bytes, is_fresh: bool) -> Bytes:
        if is_fresh:  # its pages are taken while the card works
            wait([self._pool.submit(out[at : at + _STEP : _PAGE].fill, 0) for at in range(0, out.size, _STEP)])
        copies, done, shared = list[Future[Any]](), 0, target.items()
        while not wait([call], _POLL_SECONDS).done:
            delivered = max(done, min(target.counters[DELIVERED], out.size))
            copies += self._copies(out, shared, done, delivered)
            done = delivered
        size = int(call.result().headers.get("sortyard-output-bytes", 0))
        if target.counters[ATTEMPTS] != 1:  # the job ran again, and may have given other bytes
            wait(copies)
            done = 0
        for copy in copies + self._copies(out, shared, done, size):
            copy.result()
        return out
