"""Moves a task's columns to and from the card, where they are little-endian and in C order."""

from itertools import accumulate
from operator import mul

from gpu.backend import Run, Stage
from gpu.cuda.card import Card
from gpu.cuda.pinning import PinnedArena
from gpu.tasks import Task, width

# For this few, waiting between stages would be much of the job. Their time then shows under copy_out.
_FEW_ITEMS = 1 << 14


class Buffers:
    """Two buffers that take turns: a kernel reads `current` and writes `spare`."""

    def __init__(self, current: int, spare: int) -> None:
        self.current = current
        self.spare = spare

    def swap(self) -> None:
        self.current, self.spare = self.spare, self.current


class Transfer:
    def __init__(self, card: Card, arena: PinnedArena, task: Task, run: Run) -> None:
        self._card = card
        self._arena = arena
        self._task = task
        self._run = run
        self._count = task.count
        self._sources = task.input_offsets(run.source)
        self._targets = task.output_offsets(run.target)
        self._stage: Stage | None = None

    def enter(self, stage: Stage) -> None:
        """Waits for the stage before, so that its errors and its time are its own."""
        if stage != self._stage:
            if self._stage is not None and self._count > _FEW_ITEMS:
                self._card.driver.synchronize()
            self._stage = stage
            self._run.step(stage)

    def upload(self, column: int, device: int) -> None:
        """The column's bytes as they are."""
        self.enter("copy_in")
        self._arena.copy_in(device, self._sources[column], self._count * width(self._task.columns[column]))

    def upload_values(self, column: int, buffers: Buffers) -> None:
        """The column ready to compute on, in `buffers.current`."""
        dtype = self._task.columns[column]
        self.upload(column, buffers.spare if self._task.fortran else buffers.current)
        self.enter("compute")
        if self._task.fortran:
            self._to_c_order(buffers.spare, buffers.current, width(dtype))
        if dtype[0] == ">":
            self.swap_bytes(buffers.current, width(dtype))

    def download(self, result: int, device: int) -> None:
        self.enter("copy_out")
        self._arena.copy_out(self._targets[result], device, self._count * width(self._task.results[result]))

    def swap_bytes(self, device: int, item_bytes: int) -> None:
        self._card.launch("swap_bytes", self._card.blocks_for(self._count), device, self._count, item_bytes)

    def _to_c_order(self, source: int, target: int, item_bytes: int) -> None:
        lengths = [length for length in self._task.shape if length > 1]
        axes = list(zip(lengths, accumulate(lengths, mul, initial=1), strict=False))
        words = [word for axis in reversed(axes) for word in axis]
        blocks = self._card.blocks_for(self._count)
        self._card.launch("transpose", blocks, source, target, self._count, item_bytes, len(axes), *words)
