"""The probes, the status and the metrics. None of them asks the worker, which may be busy or dead."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from pydantic import BaseModel, Field

from service.cluster.api.link import ClusterLink, ClusterStatus
from service.core.errors import Problem
from service.engine.engine import Engine, Usage
from service.http.openapi import describe
from service.operations.options import Query, parse_query
from sortyard import __version__

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class StatusOptions(Query):
    probe: bool = Field(False, description="Ask the cluster for its state now, which may take seconds.")


class DeviceStatus(BaseModel):
    kind: str
    name: str


class WorkerStatus(BaseModel):
    pid: int | None
    restarts: int


@dataclass
class DeviceUsage(Usage):
    cached_bytes: int


class MemoryStatus(BaseModel):
    device: DeviceUsage
    host: Usage


class QueueStatus(BaseModel):
    depth: int
    capacity: int


class Status(BaseModel):
    version: str
    device: DeviceStatus
    worker: WorkerStatus
    memory: MemoryStatus
    queue: QueueStatus
    cluster: ClusterStatus | None


def add_routes(app: FastAPI, engine: Engine, cluster: ClusterLink | None) -> None:
    supervisor = engine.supervisor

    @app.get("/healthz")
    async def liveness() -> dict[str, str]:
        """200 while the process should be left alone; 503 once its worker cannot be brought back."""
        if supervisor.state == "failed":
            engine.readiness.check_ready()
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        """503 while starting, replacing the worker or draining."""
        engine.readiness.check_ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response, openapi_extra=describe(answer={"text/plain": {}}))
    async def scrape() -> Response:
        """In Prometheus's text format."""
        return Response(await asyncio.to_thread(generate_latest, engine.metrics.registry), media_type=_METRICS_TYPE)

    @app.get("/v1/status", openapi_extra=describe(StatusOptions))
    async def status(request: Request) -> Status:
        """The device, the worker, memory, the queue and the cluster."""
        if parse_query(StatusOptions, request.scope["query_string"]).probe and cluster:
            with suppress(Problem):  # its status says why
                await cluster.check()
        device, usage = engine.resources.budgets.device, engine.usage()
        return Status(
            version=__version__,
            device=DeviceStatus(kind=device.kind, name=device.name),
            worker=WorkerStatus(pid=supervisor.pid, restarts=supervisor.restarts),
            memory=MemoryStatus(
                device=DeviceUsage(**vars(usage["device"]), cached_bytes=supervisor.cached_bytes), host=usage["host"]
            ),
            queue=QueueStatus(depth=engine.queue.depth, capacity=engine.queue.capacity),
            cluster=cluster.status if cluster else None,
        )
