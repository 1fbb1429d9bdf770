"""A job's request and its reply, apart from any connection: an asynchronous job has none."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from service.core.tenants import Tenant
from service.memory.content import Content
from service.memory.segments import SegmentPart
from service.operations.options import JobOptions
from service.storage.dataset import Description
from service.storage.sources import ContentSource, RawLayout, Upload
from service.workers.helper_protocol import PartContext
from service.workers.queue import QueueTicket


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | Content  # content lasts as long as the job's memory, unless it is retained


class JobRequest(NamedTuple):
    options: JobOptions  # their type says which operation it is
    tenant: Tenant
    accept: str
    root_path: str
    ticket: QueueTicket | None  # a plan has none
    body: Upload | None = None
    saved: tuple[ContentSource, RawLayout] | None = None  # stands for the body or the dataset
    dataset_id: str | None = None  # for an answer that is stored
    # Told of a file that is about to be published, and of what the reply will then be.
    before_publishing: Callable[[str, Reply], Awaitable[None]] | None = None
    part: PartContext | None = None  # on a cluster's worker
    once_admitted: Callable[[], Awaitable[None]] | None = None
    second: tuple[Content, int] | None = None  # a second input, and where its items begin
    shared_input: SegmentPart | None = None  # stands for the body
    shared_output: SegmentPart | None = None  # takes a raw answer that fits it


class Runner(Protocol):
    """Runs one request, on this machine or on the cluster."""

    async def check(self) -> None:
        """Refuses what it can without computing, for a job that will run later."""

    async def compute(self) -> object:
        """May be cancelled at any time, and then leaves nothing behind."""

    async def deliver(self) -> Reply: ...


# All that the job holds is released when the stack closes.
RunnerFactory = Callable[[JobRequest, ExitStack], Runner]


def dataset_reply(dataset: Description, root_path: str, headers: dict[str, str] | None = None) -> Reply:
    own = {"location": f"{root_path}/v1/datasets/{dataset.id}", "content-type": "application/json"}
    return Reply(201, own | (headers or {}), dataset.model_dump_json().encode())
