"""The segments that the worker has mapped. Each stays pinned from its first job until its caller lets go of it."""

import ctypes
from collections.abc import Mapping, Sequence
from mmap import mmap
from typing import TypeVar

from gpu.backend import Backend
from gpu.errors import FileFault
from gpu.messages import SegmentUse
from gpu.places import Extents, Source
from gpu.run import Run
from gpu.segments import HEADER_BYTES, Flow, Segment

P = TypeVar("P", bound=Source)


class SegmentTable:
    def __init__(self, backend: Backend, arena: mmap) -> None:
        self._backend = backend
        self._arena = arena
        self._segments: dict[str, Segment] = {}

    def reached(self, run: Run, uses: Mapping[int, SegmentUse], files: Sequence[int]) -> Run:
        """A segment's places become offsets from the arena, beyond its ends, and the card copies them like any."""
        offsets, flow = {}, Flow()
        for file, use in uses.items():
            if use.id not in self._segments:
                self._segments[use.id] = _mapped(files[file], use.size)
            offsets[file] = self._offset(segment := self._segments[use.id]) + HEADER_BYTES
            if use.counts:
                (flow.follow if use.counts == "filled" else flow.lead)(segment, offsets[file])

        def moved(place: P) -> P | Extents:
            if not isinstance(place, Extents) or place.file not in offsets:
                return place
            return Extents(tuple((offsets[place.file] + start, size) for start, size in place.extents))

        return run._replace(sources=list(map(moved, run.sources)), targets=list(map(moved, run.targets)), flow=flow)

    def size_of(self, id: str) -> int:
        return self._segments[id].size if id in self._segments else 0

    def forget(self, id: str) -> None:
        if segment := self._segments.pop(id, None):
            self._backend.unpin(start := self._offset(segment), start + len(segment.map))

    def _offset(self, segment: Segment) -> int:
        return segment.address - ctypes.addressof(ctypes.c_char.from_buffer(self._arena))


def _mapped(descriptor: int, size: int) -> Segment:
    try:
        return Segment(descriptor, size)
    except OSError as error:
        raise FileFault(f"shared memory cannot be mapped: {error.strerror}") from None
