"""Threads that each take a piece from start to end, so that one's copies overlap another's computing."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.backend import Backend
from gpu.memory.units import MIB
from gpu.places import Extents, Generated, Source, packed
from gpu.planning import working_bytes
from gpu.relay import Relay
from gpu.run import Run, Stage
from gpu.spill.plan import PieceWorkspace
from gpu.storage import Storage
from gpu.tasks import RowTask

_STAGED_AT_ONCE = 32 * MIB


class Lane:
    def __init__(self, lanes: "Lanes", block: int, staging: int) -> None:
        self._lanes = lanes
        self.block = block
        self.staging = staging  # an arena offset

    def run(
        self,
        task: RowTask,
        sources: Sequence[Source],
        targets: Sequence[Extents],
        *,
        is_final: bool = True,
        edges: NDArray[np.int64] | None = None,
        relay: Relay | None = None,
    ) -> Sequence[Extents]:
        """Returns where in the arena the results are, until this lane's next piece."""
        lanes, storage, free = self._lanes, self._lanes.storage, self.staging + task.boundary_bytes
        assert working_bytes(task, lanes.backend.device) <= lanes.pieces.lane_bytes, "a piece is larger than planned"
        landings = targets
        if lanes.pieces.staged:
            staged = packed(task.column_sizes + task.result_sizes, free)
            sources, landings = list(map(self._stage, sources, staged)), staged[len(sources) :]
        if edges is not None:
            np.subtract(edges, edges[0], out=storage.array(self.staging, edges.size, "<i8"))
            sources = [*sources, Extents.at(self.staging, task.boundary_bytes)]
        lanes.enter("compute")
        lanes.backend.run(task, Run(sources, landings, self.block, lanes.enter, relay))
        if lanes.pieces.staged:
            for target, landing in zip(targets, landings, strict=True):
                for part in self._stretches(landing):
                    storage.write(target.part(part.start, part.stop), self._bytes(landing)[part], is_final)
        lanes.count(task.count)
        return landings

    def _stage(self, source: Source, place: Extents) -> Source:
        if isinstance(source, Generated):
            return source
        for part in self._stretches(place):
            self._lanes.storage.read(source.part(part.start, part.stop), self._bytes(place)[part])
        return place

    def _stretches(self, place: Extents) -> Iterator[slice]:
        """Short jobs need not wait for the disk to move a whole piece."""
        for start in range(0, place.size, _STAGED_AT_ONCE):
            self._lanes.enter("compute")
            yield slice(start, min(start + _STAGED_AT_ONCE, place.size))

    def _bytes(self, place: Extents) -> NDArray[Any]:
        return self._lanes.storage.array(*place.extents[0])


Piece = Callable[[Lane], object]


class Lanes:
    def __init__(
        self, backend: Backend, storage: Storage, workspace: PieceWorkspace, run: Run, advance: Callable[[int], None]
    ) -> None:
        """`advance` is told how many items have been through the back end."""
        self._advance = advance
        self._items_done = 0
        self.backend = backend
        self.storage = storage
        self.pieces = pieces = workspace.pieces
        self._enter, self._offer = run.enter, run.offer
        self._reporting = threading.Lock()
        self._lanes = [
            Lane(self, run.block + number * pieces.lane_bytes, workspace.room + number * pieces.staging_bytes)
            for number in range(pieces.lanes)
        ]

    def enter(self, stage: Stage) -> None:
        """The lanes' stages overlap, so all their time counts as one."""
        with self._reporting:
            self._enter("compute")

    def count(self, items: int) -> None:
        with self._reporting:
            self._items_done += items
            self._advance(self._items_done)

    def run(self, pieces: Iterable[Piece]) -> None:
        """Starts them in order and returns when all have ended. Of several errors, the earliest piece's is raised."""
        waiting, taking = enumerate(pieces), threading.Lock()
        errors: dict[int, BaseException] = {}

        def work(lane: Lane, is_new_thread: bool = True) -> None:
            number = -1
            try:
                if is_new_thread:
                    self.backend.enter_thread()
                while not errors:
                    with taking:
                        number, piece = next(waiting, (number, None))
                    if piece is None:
                        return
                    piece(lane)
                    if self._offer:
                        with self._reporting:
                            self._offer(range(lane.block, lane.block + self.pieces.lane_bytes))
            except BaseException as error:
                errors[number] = error

        threads = [threading.Thread(target=work, args=(lane,)) for lane in self._lanes[1:]]
        for thread in threads:
            thread.start()
        work(self._lanes[0], is_new_thread=False)
        for thread in threads:
            thread.join()
        if errors:
            raise errors[min(errors)]
