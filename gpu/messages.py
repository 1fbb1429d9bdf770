"""The records that pass between the API process and the worker. Data stays in the arena."""

from typing import Literal

from msgspec import Struct, field

from gpu.errors import Flaw, Resource
from gpu.logs import current_request
from gpu.memory.cache import CacheKey
from gpu.places import Extents, Source
from gpu.planning import Device
from gpu.program import Program, decoded
from gpu.spill.stepwise import StepwiseWorkspace

Counter = Literal["filled", "delivered"]


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    device: str
    arena_fd: int
    cache_dir: str
    debug_sync: bool
    heartbeat_timeout: float


class SegmentUse(Struct, array_like=True):
    id: str
    size: int
    counts: Counter | None  # if the caller copies meanwhile


class WorkerJob(_Message, omit_defaults=True):
    """Jobs run in the order sent, but for those that pass a long one."""

    id: int
    encoded_program: bytes  # most small jobs repeat one, which is then not decoded again
    sources: list[Source]
    targets: list[Extents]
    limit: int  # the device budget
    workspace: StepwiseWorkspace | None = None  # unless it runs whole
    files: int = 0  # how many descriptors come with it
    request_id: str = field(default_factory=current_request.get)  # for the worker's log
    passes: int = 0  # the id of a job that gives way to it
    # These are for a job that runs whole on a card.
    cache_keys: dict[int, CacheKey] = {}  # by input
    only_cached: list[str] = []  # the datasets that have not been read into their places
    segments: dict[int, SegmentUse] = {}  # by file

    @property
    def program(self) -> Program:
        return decoded(self.encoded_program)


class Cancel(_Message):
    id: int


class Forget(_Message):
    id: str  # of a dataset or a segment that is gone


class Pin(_Message):
    spans: list[tuple[int, int]]


class Unpin(_Message):
    id: int
    spans: list[tuple[int, int]]


class Ready(_Message):
    device: Device


class Heartbeat(_Message):
    used_bytes: int = 0
    job: int = 0  # the one that is running, and how much of it is done
    progress: float = 0.0
    cached_bytes: int = 0


class Unpinned(_Message):
    id: int


class Exhausted(_Message):
    resource: Resource
    required: int | None
    available: int | None


class Overflowed(_Message):
    index: int
    step: int


class Flawed(_Message):
    flaw: Flaw
    index: int


class FileFailed(_Message):
    reason: str


class Abandoned(_Message):
    """The job was cancelled."""


class Missed(_Message):
    """An input was not there."""


Failure = Exhausted | Overflowed | Flawed | FileFailed | Abandoned | Missed


class Finished(_Message, omit_defaults=True):
    id: int
    failure: Failure | None
    seconds: dict[str, float]  # by stage
    peak_bytes: int
    retried: bool  # after a failed allocation
    lengths: list[int] = []  # the true ones, of the outputs
    cached_bytes: int = 0
    cached: list[str] = []  # which of its datasets are in the cache now


class Dying(_Message):
    """Last words, so that the cause of death is known outside the log."""

    reason: str
    is_device_error: bool


ToWorker = Start | WorkerJob | Cancel | Forget | Pin | Unpin
FromWorker = Ready | Heartbeat | Unpinned | Finished | Dying
