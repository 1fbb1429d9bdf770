"""Takes a program through its steps, with its slots on the device or, if it does not fit, on the host."""

from collections.abc import Callable, Sequence
from typing import cast

from gpu.backend import Backend
from gpu.errors import Overflow
from gpu.places import Extents, Source
from gpu.planning import block_layout, working_bytes
from gpu.program import Program
from gpu.run import Lengths, Run
from gpu.tasks import Copy, Slot, Task

# Given a step's number, its task, and the slots that it reads and writes.
StepRunner = Callable[[int, Task, Sequence[int], Sequence[int]], Lengths]


class Slots:
    """Where each of a running program's slots is, and how long it has turned out to be."""

    def __init__(self, program: Program, run: Run, kept: dict[int, Extents]) -> None:
        """`kept` has the places of the slots that are not read or written where the job has them."""
        self._program = program
        self._slots = list(program.slots)
        self._given: dict[int, Source] = dict(enumerate(run.sources))
        self._given.update(zip(program.outputs, run.targets, strict=True))
        self._places = self._given | kept

    def __getitem__(self, number: int) -> Slot:
        return self._slots[number]

    def given(self, number: int) -> Source | None:
        """The job's own place for an input or an output."""
        return self._cut(number, self._given[number]) if number in self._given else None

    def sources(self, numbers: Sequence[int]) -> list[Source]:
        return [self._cut(number, self._places[number]) for number in numbers]

    def targets(self, numbers: Sequence[int]) -> list[Extents]:
        return cast(list[Extents], self.sources(numbers))

    def fill(self, run_step: StepRunner, after_step: Callable[[Sequence[int]], None] = lambda _: None) -> list[int]:
        """Runs every step, and returns the outputs' lengths."""
        program = self._program
        for number, (step, writes) in enumerate(zip(program.steps, program.writes, strict=True)):
            task = step.task
            if (reads := tuple(self._slots[slot] for slot in step.reads)) != task.reads:
                task = task.fitted(reads)
            self._slots[writes.start : writes.stop] = task.writes
            try:
                lengths = None if task.is_empty else run_step(number, task, step.reads, writes)
            except Overflow as error:
                raise Overflow(error.index, number) from None
            for slot, length in zip(writes, lengths or (), strict=False):
                self._slots[slot] = self._slots[slot]._replace(length=length)
            after_step(writes)
        return [self._slots[number].length for number in program.outputs]

    def _cut(self, number: int, place: Source) -> Source:
        slot = self._slots[number]
        return place if slot == self._program.slots[number] else place.part(0, slot.size)


def run_whole(program: Program, run: Run, backend: Backend) -> list[int]:
    """Returns the outputs' lengths."""
    layout = block_layout(program, backend.device)
    if program.is_one_task and not layout.slots.offsets:  # most small jobs, which are spared the rest
        return backend.run(program.tasks[0], run) or program.output_lengths

    with backend.slot_memory(run.block, layout.slots.size) as base:
        offsets = layout.slots.offsets.items()
        kept = {slot: Extents.resident(base + offset, program.slots[slot].size) for slot, offset in offsets}
        for slot, source in enumerate(run.sources):
            if isinstance(source, Extents) and source.is_resident:  # it is read where it lies
                kept.pop(slot, None)
        slots, waiting = Slots(program, run, kept), {slot for slot in kept if slot < program.inputs}

        def copy(slot: int, source: Source | None, target: Source | None) -> None:
            if source and isinstance(target, Extents) and slots[slot].length:
                backend.run(Copy(slot=slots[slot]), run._replace(sources=[source], targets=[target]))

        def run_step(_: int, task: Task, reads: Sequence[int], writes: Sequence[int]) -> Lengths:
            assert working_bytes(task, backend.device) <= layout.working_bytes, "a step is larger than planned"
            for slot in waiting.intersection(reads):
                copy(slot, slots.given(slot), kept[slot])
            waiting.difference_update(reads)
            own = Run(slots.sources(reads), slots.targets(writes), base + layout.slots.size, run.enter, flow=run.flow)
            return backend.run(task, own)

        def copy_out(writes: Sequence[int]) -> None:
            for slot in writes:
                copy(slot, kept.get(slot), slots.given(slot))

        return slots.fill(run_step, copy_out)
