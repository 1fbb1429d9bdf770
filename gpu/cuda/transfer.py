"""Moves a task's columns to and from the card, where they are little-endian and lie row by row."""

from math import gcd
from typing import NamedTuple

from gpu.bfloat16 import BFLOAT16
from gpu.cuda import strides
from gpu.cuda.card import Card
from gpu.cuda.pinning import PinnedArena
from gpu.generation import random_bits
from gpu.places import Extents, Generated, Source
from gpu.run import Run, Stage
from gpu.tasks import Copy, RowTask, width

_PATTERNS = {"iota": 0, "ones": 1, "random": 2}  # `Pattern` in generate.cu
# For this few, waiting between stages would be much of the job. Their time then shows under copy_out.
_FEW_ITEMS = 1 << 14


class Buffers:
    """Two buffers that take turns: a kernel reads `current` and writes `spare`."""

    def __init__(self, current: int, spare: int) -> None:
        self.current = current
        self.spare = spare

    def swap(self) -> None:
        self.current, self.spare = self.spare, self.current


class Rows(NamedTuple):
    """The kernels' `Rows`."""

    offsets: int  # 0 unless ragged
    number: int
    length: int  # if ragged, of all rows together

    @property
    def items(self) -> int:
        return self.length if self.offsets else self.number * self.length


class Spare(NamedTuple):
    """A buffer through which items may pass, a part at a time if it is small."""

    address: int
    size: int


class Mover:
    """Copies between a slot's place and the card's working memory."""

    def __init__(self, card: Card, arena: PinnedArena, run: Run, count: int) -> None:
        self._card = card
        self._arena = arena
        self._run = run
        self._count = count
        self._stage: Stage | None = None

    def enter(self, stage: Stage) -> None:
        """Waits for the stage before, so that its errors and its time are its own."""
        if stage != self._stage:
            if self._stage is not None and self._count > _FEW_ITEMS:
                self._card.driver.synchronize()
            self._stage = stage
            self._run.enter(stage)

    def checkpoint(self) -> None:
        """For a computation of many steps."""
        self._stage = "compute"
        self._run.enter("compute")

    def fetch(self, source: Source, count: int, device: int) -> None:
        if isinstance(source, Generated):
            self.make(source, device, count)
            return
        self.enter("compute" if source.is_resident else "copy_in")
        copy, flow = self._card.driver.copy if source.is_resident else self._arena.copy_in, self._run.flow
        for offset, size, before in source.runs():
            for start, part in flow.arriving(offset, size) if flow and not source.is_resident else [(offset, size)]:
                copy(device + before + start - offset, start, part)

    def store(self, target: Extents, device: int) -> None:
        self.enter("compute" if target.is_resident else "copy_out")
        if target.is_resident and target.address == device:
            return
        for offset, size, before in target.runs():
            if target.is_resident or self._run.flow is None:
                (self._card.driver.copy if target.is_resident else self._arena.copy_out)(offset, device + before, size)
                continue
            for start, part in self._run.flow.leaving(offset, size):
                self._arena.copy_out(start, device + before + start - offset, part)
                self._card.driver.synchronize()

    def store_aside(self, target: Extents, device: int) -> None:
        """The copy goes on beside later uploads, since the bus carries both ways at once, until `await_stores`."""
        self._card.driver.synchronize()
        self.enter("copy_out")
        for offset, size, before in target.runs():
            self._arena.copy_out(offset, device + before, size, aside=True)

    def await_stores(self) -> None:
        self.enter("copy_out")
        self._card.driver.synchronize_aside()
        self.enter("compute")

    def make(self, source: Generated, device: int, count: int) -> None:
        self.enter("compute")
        item = width(source.dtype), source.dtype[1] == "f", source.dtype == BFLOAT16, random_bits(source.dtype)
        words = (*item, _PATTERNS[source.pattern], source.seed, source.first, source.period)
        self._card.launch("generate", self._card.blocks_for(count), device, count, *words)


def copy(task: Copy, run: Run, card: Card, arena: PinnedArena) -> None:
    mover, [source], [target] = Mover(card, arena, run, task.slot.length), run.sources, run.targets
    if target.is_resident:
        mover.fetch(source, task.slot.length, target.address)
    else:
        mover.store(target, source.address)


class Transfer(Mover):
    def __init__(self, card: Card, arena: PinnedArena, task: RowTask, run: Run) -> None:
        super().__init__(card, arena, run, task.count)
        self._task = task

    def upload_rows(self, device: int) -> Rows:
        task = self._task
        if task.ragged_rows is None:
            return Rows(0, task.rows, task.row_length)
        self.fetch(self._run.sources[-1], task.rows + 1, device)
        return Rows(device, task.rows, self._count)

    def upload_in_rows(self, column: int, buffers: Buffers) -> None:
        """Into `buffers.current`, in the column's own byte order."""
        task, size = self._task, width(self._task.columns[column])
        self._land(column, 0, self._count, buffers.spare if task.is_transposed else buffers.current)
        if task.is_transposed:
            copy_strided(
                self._card, buffers.spare, buffers.current, range(self._count), size, size, strides.rows_in_input(task)
            )

    def upload_values(self, column: int, buffers: Buffers) -> None:
        """Into `buffers.current`, ready to compute on."""
        self.upload_in_rows(column, buffers)
        if (dtype := self._task.columns[column])[0] == ">":
            self.swap_bytes(buffers.current, self._count, width(dtype))

    def upload_through(self, column: int, device: int, item_bytes: int, spare: Spare) -> None:
        """Like `upload_in_rows`, with no second buffer of the column's size. `item_bytes` may widen the items."""
        task, size = self._task, width(self._task.columns[column])
        if not task.is_transposed and size == item_bytes:
            self._land(column, 0, self._count, device)
            return
        for part in _parts(self._count, spare.size // size):
            self._land(column, part.start, part.stop, spare.address)
            copy_strided(
                self._card, device, spare.address, part, item_bytes, size, strides.input_in_rows(task), scatters=True
            )

    @property
    def can_overlap(self) -> bool:
        """Whether results go to the host as they lie on the card, and are large enough to go aside."""
        task = self._task
        is_plain = task.rows == 1 and not task.is_transposed and task.window is None
        return is_plain and task.result_count > _FEW_ITEMS

    def download(self, result: int, source: int, spare: Spare, row_length: int, item_bytes: int = 0) -> None:
        """From rows of `row_length` items, which may be of another width than the result's."""
        task, count, target = self._task, self._task.result_count, self._run.targets[result]
        size = width(task.results[result])
        item_bytes = item_bytes or size
        first, axes = strides.result_in_rows(task, row_length)
        source += first * item_bytes
        if axes is None and item_bytes == size:
            self.store(target, source)
            return
        if target.is_resident:
            spare = Spare(target.address, target.size)
        for part in _parts(count, spare.size // size):
            self.enter("compute")
            if axes is None and (item_bytes, size) == (4, 8):
                self._card.launch(
                    "widen", self._card.blocks_for(len(part)), source + 4 * part.start, spare.address, len(part)
                )
            else:
                copy_strided(self._card, source, spare.address, part, item_bytes, size, axes or [(count, 1)])
            self.store(target.part(part.start, part.stop, size), spare.address)

    def swap_bytes(self, device: int, count: int, item_bytes: int) -> None:
        self._card.launch("swap_bytes", self._card.blocks_for(count), device, count, item_bytes)

    def _land(self, column: int, start: int, stop: int, device: int) -> None:
        source, dtype = self._run.sources[column], self._task.columns[column]
        if stop - start < self._count:
            source = source.part(start, stop, width(dtype))
        self.fetch(source, stop - start, device)
        self.enter("compute")


def copy_strided(
    card: Card,
    strided: int,
    dense: int,
    part: range,
    strided_bytes: int,
    dense_bytes: int,
    axes: strides.Axes,
    scatters: bool = False,
) -> None:
    """Between `dense`, which holds `part` of the items that `axes` count, and their places in `strided`."""
    if (words := dense_bytes // gcd(dense_bytes, 8)) > 1:  # a record is one more axis, of words
        axes = [*((length, stride * words) for length, stride in axes), (words, 1)]
        part, strided_bytes = range(part.start * words, part.stop * words), dense_bytes // words
        dense_bytes = strided_bytes
    steps = [word % 2**64 for axis in reversed(axes) if axis[0] > 1 for word in axis]
    head = (strided, dense, part.start, len(part), strided_bytes, dense_bytes, scatters, len(steps) // 2)
    card.launch("copy_strided", card.blocks_for(len(part)), *head, *steps)


def _parts(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]
