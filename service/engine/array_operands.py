"""Brings an array's inputs to where the worker will look for them, unless it may have them already."""

from functools import partial

from gpu.places import Generated
from service.engine.array_plan import ArrayPlan
from service.engine.inputs import ArrayInput
from service.engine.operands import Operands
from service.engine.request import JobRequest
from service.engine.reservation import NONE_SHARED, Reservation, Reserver, SharedPlaces
from service.memory.arena import Lease
from service.memory.content import InMemory, OnDisk


def shared_places(request: JobRequest, plan: ArrayPlan) -> SharedPlaces:
    """The answer goes straight to the caller only if it needs no more work, and would not overwrite the input."""
    data, result, options = request.shared_input, request.shared_output, request.options
    if result is None:
        return SharedPlaces(data) if data else NONE_SHARED
    is_final = plan.format == "raw" and not (plan.table_format or plan.program.may_leave_gaps)
    if not is_final or options.answers_verdict or options.compression or plan.program.output_bytes > result.size:
        return SharedPlaces(data)
    return SharedPlaces(None if data and data.segment is result.segment else data, result)


async def gather_operands(request: JobRequest, reserver: Reserver, job: Reservation, array: ArrayInput) -> Operands:
    operands, options, program, plan = Operands(), request.options, job.placement.program, job.plan
    sizes = program.input_sizes[:-1] if request.second else program.input_sizes
    operands.sources += operands.places(job.data, job.data_start, sizes)
    if options.generate:
        operands.sources = [Generated(options.generate, plan.data.dtypes[0], options.seed or 0)]
    tag = array.content.tag if array.content else None
    if tag and len(sizes) == 1 and operands.allow_caching(0, tag, array.start, sizes[0]):
        if job.data is not array.content:
            operands.unread[tag.id] = partial(array.receive, job)
    else:
        await array.receive(job)

    if request.second:
        (content, start), size = request.second, program.input_sizes[-1]
        room = await reserver.within_reach(job.placement, content, size)
        operands.sources += operands.places(room, start if room is content else 0, [size])
        is_cacheable = operands.allow_caching(len(sizes), content.tag, start, size)
        if room is not content:
            assert isinstance(content, OnDisk) and isinstance(room, InMemory)
            read = partial(content.read_into, start, room.lease)
            if is_cacheable and content.tag and content.tag.id not in operands.unread:
                operands.unread[content.tag.id] = read
            else:
                await read()

    header_bytes = plan.header_room if isinstance(job.result, Lease) else len(plan.header)
    operands.targets = operands.places(job.result, header_bytes, program.output_sizes, is_input=False)
    return operands
