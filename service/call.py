"""A job's request and its outcome, apart from any connection: an asynchronous job has none."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.requests import Request

from service.body import headers_of
from service.content import Content
from service.options import Options
from service.queue import Place
from service.sources import RawLayout, Stored
from service.tables.messages import OfPart
from service.tenants import Tenant


class Outcome(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | Content  # content lasts as long as the job's memory, unless it is retained


class Call(NamedTuple):
    options: Options
    tenant: Tenant
    accept: str
    root_path: str
    place: Place | None  # a plan has none
    saved: tuple[Stored, RawLayout] | None = None  # stands for the body or the dataset
    dataset_id: str | None = None  # for an answer that is stored
    # Told of a file that is about to be published, and of what the outcome will then be.
    before_publishing: Callable[[str, Outcome], Awaitable[None]] | None = None
    of_part: OfPart | None = None  # on a cluster's worker
    once_admitted: Callable[[], Awaitable[None]] | None = None

    @classmethod
    def of(cls, request: Request, options: Options, tenant: Tenant, place: Place | None) -> "Call":
        return cls(options, tenant, headers_of(request).get("accept", ""), request.scope.get("root_path", ""), place)
