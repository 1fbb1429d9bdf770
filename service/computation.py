"""Has the worker run an admitted job, and tries a leaner way if others have taken the device's memory."""

from gpu import messages as m
from gpu.places import Generated, Source, Stored, packed
from gpu.spill.plan import Workspace
from service.admission import Admission, Admitted
from service.arena import Lease
from service.content import InMemory, OnDisk
from service.errors import Problem
from service.formats.schema import type_name
from service.runtime import Runtime


async def compute(runtime: Runtime, admission: Admission, job: Admitted) -> tuple[Admitted, dict[str, float]]:
    """Returns the job as it ran in the end, and the seconds of each stage."""
    budgets, outcome = runtime.budgets, await _run(runtime, job)
    if isinstance(failure := outcome.failure, m.Exhausted) and not job.placement.scratch_on_disk:
        leaner = budgets.leaner(job.work.in_memory(), job.placement, failure.required, failure.available)
        if leaner:
            job = await admission.readmit(job, leaner)
            outcome = await _run(runtime, job)
    if isinstance(job.data, OnDisk) and job.work.origin == "file":
        await job.data.check_unchanged()
    if outcome.failure:
        raise _explained(runtime, job, outcome.failure)
    return job, outcome.seconds


async def _run(runtime: Runtime, job: Admitted) -> m.Finished:
    work, task, pieces = job.work, job.placement.task, job.placement.pieces
    files: list[int] = []

    def locate(place: Lease | InMemory | OnDisk, start: int) -> tuple[int, int | None]:
        if not isinstance(place, OnDisk):
            return place.offset + start, None
        files.append(place.descriptor)
        return start, len(files) - 1

    offset, file = locate(job.data, job.data_start)
    sources: list[Source] = [*packed(task.column_sizes, offset, file)]
    if work.options.generate:
        sources = [Generated(work.options.generate, work.options.seed or 0)]
    header_bytes = len(work.header) if job.placement.answer_on_disk else work.header_room
    targets = packed(task.result_sizes, *locate(job.result, header_bytes))
    workspace = None
    if pieces:
        start, scratch_file = locate(job.scratch, 0)
        workspace = Workspace(pieces, job.room.offset, Stored.at(start, pieces.scratch_bytes, scratch_file))
    boundaries = offset + task.input_bytes - task.boundary_bytes
    message = m.Job(0, task, sources, boundaries, targets, runtime.budgets.device_bytes, workspace)
    return await runtime.queue.run(message, files, job.data, job.result, job.room, job.scratch)


def _explained(runtime: Runtime, job: Admitted, failure: m.Failure) -> Problem:
    if isinstance(failure, m.Exhausted):
        return runtime.budgets.shortage(job.work, job.placement, failure.resource, failure.required, failure.available)
    if isinstance(failure, m.Overflowed):
        name = type_name(job.work.task.results[0])
        detail = f"The result at index {failure.index} does not fit {name}. Use out_dtype=float64 or overflow=wrap."
        return Problem("overflow", detail, index=failure.index)
    assert isinstance(failure, m.FileFailed), "only a job that nobody waits for is abandoned"
    return Problem("internal", f"A file of the job failed: {failure.reason}. Check the server's disks.")
