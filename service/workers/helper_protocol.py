"""The records that pass between the API process and a helper.

An array is decoded or encoded on request. A table's job is a conversation: the helper leads, and asks the API
process for memory and for the worker.
"""

from typing import Any, Literal

from msgspec import Struct

from gpu.places import Extents
from gpu.planning import Device
from gpu.program import Program
from service.core.errors import Problem
from service.formats import codec
from service.formats.compression import Compression
from service.formats.joining.parts import Parts
from service.formats.registry import FormatName
from service.formats.schema import ArrayOptions, Schema

Goal = Literal["survey", "outline", "plan", "answer", "join"]

UPLOAD_PART_BYTES = 10 << 20  # as pyarrow cuts an upload. It copies the parts that are under way


class _Message(Struct, tag=True):
    pass


class Attach(_Message):
    arena_fd: int


class Measure(_Message):
    format: FormatName
    start: int
    stop: int


class Open(_Message):
    body: Measure
    options: ArrayOptions
    allowance: int


class Fill(_Message):
    base: int


class Encode(_Message):
    job: codec.EncodeJob
    allowance: int


class Done(_Message):
    size: int = 0
    schema: Schema | None = None


class Refused(_Message):
    code: str
    detail: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, problem: Problem) -> "Refused":
        return cls(problem.code, problem.detail, problem.fields)

    def problem(self) -> Problem:
        return Problem(self.code, self.detail, **self.fields)


class PartContext(Struct, frozen=True):
    """What one part of a cluster's answer takes from the rest of the job."""

    codec: str | None  # of the input, if that was Parquet
    initials: tuple[str | None, ...] = ()  # for each column of a scan


class TableJob(_Message):
    """Descriptors come with it: of the data if that is a file, and then of any answer that `writes_file`."""

    goal: Goal
    module: str  # the operation's `TableOperation`
    options: bytes  # pickled
    format: FormatName | Literal["json or jsonl"]
    answer_format: FormatName | None  # by default the data's
    offset: int | None  # in the arena
    size: int
    writes_file: bool
    budget: int
    device: Device
    device_bytes: int
    part: PartContext | None
    parts: Parts | None = None  # that the data is made of

    @property
    def has_answer_file(self) -> bool:
        return self.writes_file and self.goal == "answer"


class Granted(_Message):
    offset: int | None = 0  # to `Reserve`: a place in the arena or, if a descriptor comes with it, a file
    lengths: list[int] = []  # to `Compute`: those of the outputs


class Expect(_Message):
    """Regions that the job is sure to need, so that it can be refused before it has filled them."""

    size: int


class Way(Struct, frozen=True):
    program: Program | None  # its largest
    region_bytes: int  # the most at once
    kept_bytes: int  # of the helper's own memory
    working_bytes: int  # and for its batches, which never take much of the budget


class Estimate(_Message):
    """What the job will take, as far as that shows before the data is decoded."""

    rows: int
    best: Way  # in these budgets
    lean: Way  # where they are tight


class Outline(_Message):
    names: list[str]
    rows: int | None  # if they are known without being counted


class Surveyed(_Message):
    """The columns that the options need, from the data's own description of itself."""

    rows: int
    cell_bytes: int
    schema: bytes
    codec: str | None
    group_rows: list[int]  # of Parquet


class Allow(_Message):
    budget_bytes: int


class Reserve(_Message):
    """Regions are numbered from 0 as they are granted."""

    size: int


class Shrink(_Message):
    region: int
    size: int  # 0 releases it


class Compute(_Message):
    """The `file` of these places is a region's number."""

    program: Program
    sources: list[Extents]
    targets: list[Extents]


class AnswerPart(Struct, frozen=True, array_like=True):
    rows: int
    start: int  # in the answer's bytes
    stop: int


class Answered(_Message):
    format: FormatName
    region: int | None  # none if it went to the file
    size: int
    rows: int
    raw_dtype: str | None
    seconds: dict[str, float]  # by stage
    parts: list[AnswerPart] = []  # if they were asked for
    lone_header: bool = False  # see `Answer`


class Place(Struct, frozen=True):
    offset: int | None  # in the arena. If none, the descriptor of a file comes with the message
    size: int


class Packed(Struct, frozen=True):
    """One part of an input, as it is stored."""

    start: int
    stop: int
    compression: Compression | None
    subject: str  # in messages
    is_head: bool = False  # only its start is there


class Expand(_Message):
    data: Place
    threads: int
    thread_bytes: int  # the helper's own memory, for each
    parts: list[Packed]


class Compress(_Message):
    data: Place
    threads: int
    thread_bytes: int
    compression: Compression


class Made(_Message):
    """To `Expand` and `Compress`, which ask for regions as a table's job does."""

    region: int
    size: int
    spans: list[tuple[int, int]] = []  # of the parts


class StoreAccess(Struct, frozen=True):
    roots: tuple[str, ...]
    stall_seconds: float


class FindObjects(_Message):
    access: StoreAccess
    url: str


class ListParts(_Message):
    access: StoreAccess
    urls: list[str]


class DeleteObjects(_Message):
    access: StoreAccess
    urls: list[str]


class CopyObjects(_Message):
    access: StoreAccess
    targets: dict[str, str]


class ObjectSpan(Struct, frozen=True):
    url: str
    size: int
    start: int  # in the message's data
    stop: int


class Download(_Message):
    access: StoreAccess
    data: Place
    objects: list[ObjectSpan]


class Upload(_Message):
    access: StoreAccess
    data: Place
    objects: list[ObjectSpan]
    parts_at_once: int


class Sent(_Message):
    """The store has the parts of an upload of one object. It appears once this is granted."""


class StoreReply(_Message):
    pickled: bytes


StoreJob = FindObjects | ListParts | CopyObjects | DeleteObjects | Download | Upload
Transfer = Expand | Compress | StoreJob
TransferOutcome = Made | StoreReply
TableOutcome = Surveyed | Outline | Estimate | Answered  # by goal


class Idle(_Message):
    """The last reply of a job. The helper holds nothing of it any more."""

    outcome: Done | Refused | TableOutcome | TransferOutcome
    grown_bytes: int


Ask = Expect | Allow | Reserve | Shrink | Compute
ToHelper = Attach | Measure | Open | Fill | Encode | TableJob | Transfer | Granted | Refused
FromHelper = Idle | Done | Refused | TableOutcome | TransferOutcome | Ask | Sent
