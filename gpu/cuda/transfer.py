"""Moves a task's columns to and from the card, where they are little-endian and lie row by row."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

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


class Rows(NamedTuple):
    """The kernels' `Rows`."""

    offsets: int  # 0 unless ragged
    number: int
    length: int  # if ragged, of all rows together

    @property
    def items(self) -> int:
        return self.length if self.offsets else self.number * self.length


def _strides(lengths: list[int]) -> list[int]:
    """With the first axis fastest."""
    return list(accumulate(lengths[:-1], mul, initial=1))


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

    def upload_rows(self, device: int) -> Rows:
        task = self._task
        if task.ragged_rows is None:
            return Rows(0, task.rows, task.row_length)
        self.enter("copy_in")
        self._arena.copy_in(device, task.boundaries_offset(self._run.source), task.boundary_bytes)
        return Rows(device, task.rows, self._count)

    def upload_in_rows(self, column: int, buffers: Buffers) -> None:
        """Into `buffers.current`, in the column's own byte order."""
        task = self._task
        self.enter("copy_in")
        landing = buffers.spare if task.is_transposed else buffers.current
        self._arena.copy_in(landing, self._sources[column], self._count * width(task.columns[column]))
        self.enter("compute")
        if task.is_transposed:
            lengths = list(task.shape)
            axes = list(zip(lengths, _strides(lengths) if task.fortran else _strides(lengths[::-1])[::-1], strict=True))
            if task.axis is not None:
                axes.append(axes.pop(task.axis))
            self._transpose(buffers.spare, buffers.current, self._count, width(task.columns[column]), axes)

    def upload_values(self, column: int, buffers: Buffers) -> None:
        """Into `buffers.current`, ready to compute on."""
        self.upload_in_rows(column, buffers)
        if (dtype := self._task.columns[column])[0] == ">":
            self.swap_bytes(buffers.current, self._count, width(dtype))

    def download(self, result: int, source: int, spare: int, row_length: int, item_bytes: int = 0) -> None:
        """From rows of `row_length` items, which may be 4-byte positions for an 8-byte result."""
        task, count = self._task, self._task.result_count
        result_bytes = width(task.results[result])
        widens = item_bytes not in (0, result_bytes)
        if task.axis is not None and task.rows > 1 and (task.is_transposed or row_length != task.kept):
            others = [length for axis, length in enumerate(task.shape) if axis != task.axis]
            axes = list(zip(others, _strides([row_length, *others[::-1]])[:0:-1], strict=True))
            axes.insert(task.axis, (task.kept, 1))
            self.enter("compute")
            self._transpose(source, spare, count, item_bytes or result_bytes, axes, widens)
            source = spare
        elif widens:
            self.enter("compute")
            self._card.launch("widen", self._card.blocks_for(count), source, spare, count)
            source = spare
        self.enter("copy_out")
        self._arena.copy_out(self._targets[result], source, count * result_bytes)

    def swap_bytes(self, device: int, count: int, item_bytes: int) -> None:
        self._card.launch("swap_bytes", self._card.blocks_for(count), device, count, item_bytes)

    def _transpose(
        self, source: int, target: int, count: int, item_bytes: int, axes: list[tuple[int, int]], widens: bool = False
    ) -> None:
        """`axes` are the output's, each a length and the input's stride."""
        words = [word for axis in reversed(axes) if axis[0] > 1 for word in axis]
        blocks = self._card.blocks_for(count)
        self._card.launch("transpose", blocks, source, target, count, item_bytes, widens, len(words) // 2, *words)
