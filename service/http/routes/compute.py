"""Each operation's route, and its plan's."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fastapi import FastAPI, Request, Response

from service.core.errors import Problem
from service.engine.engine import Engine
from service.engine.planning import Plan, plan
from service.engine.request import JobRequest, RunnerFactory
from service.http.body import Body, headers_of
from service.http.middleware import Endpoint
from service.http.openapi import DATA, describe
from service.http.responses import respond
from service.http.routes.jobs import submit
from service.jobs.runner import JobRunner
from service.operations.operation import Operation
from service.operations.options import JobOptions, parse_query
from service.operations.registry import OPERATIONS
from service.workers.queue import QueueTicket

_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_INPUT, _OUTPUT = "sortyard-input", "sortyard-output"


def add_routes(
    app: FastAPI, engine: Engine, runner_for: RunnerFactory, jobs: Callable[[], JobRunner]
) -> dict[str, Endpoint]:
    """Returns the endpoints whose cost for each request matters most."""
    settings = engine.settings

    def job_request(request: Request, options: JobOptions, ticket: QueueTicket | None, body: Body) -> JobRequest:
        tenant, accept = engine.tenants[request.scope["owner"]], headers_of(request).get("accept", "")
        return JobRequest(options, tenant, accept, request.scope.get("root_path", ""), ticket, body)

    def add(operation: Operation[Any]) -> Endpoint:
        async def run(request: Request) -> Response:
            options, headers = parse_query(operation.options, request.scope["query_string"]), headers_of(request)
            is_async = "prefer" in headers and _ASYNC.search(headers["prefer"])
            if "idempotency-key" in headers and not is_async:
                raise Problem("invalid_option", "Idempotency-Key is for asynchronous jobs. Add Prefer: respond-async.")
            is_shared = _INPUT in headers or _OUTPUT in headers
            if is_shared and (is_async or options.cluster or options.store or options.out_path is not None):
                raise Problem("invalid_option", "Shared memory is for a job whose answer you wait for. Send a body.")
            engine.readiness.check_accepting()
            with Body(request, settings) as body:
                if is_async:
                    return await submit(jobs(), request, job_request(request, options, None, body))
                tenant = engine.tenants[request.scope["owner"]]
                with QueueTicket(engine.queue, tenant, options.priority) as ticket, ExitStack() as held:
                    job = job_request(request, options, ticket, body)
                    runner = runner_for(_with_shared(engine, job, headers, held) if is_shared else job, held)
                    await body.supervised(runner.compute(), options.timeout)
                    return respond(await runner.deliver(), settings.upload_timeout)

        async def make_plan(request: Request) -> Plan:
            """The memory that `dtype` and `shape`, a `dataset` or a `path` would take, with nothing uploaded."""
            options = parse_query(operation.options, request.scope["query_string"])
            with Body(request, settings) as body:
                return await plan(engine, job_request(request, options, None, body))

        name, described = operation.name, describe(operation.options, DATA, DATA)
        app.post(
            f"/v1/{name}", name=name, description=operation.summary, response_class=Response, openapi_extra=described
        )(run)
        app.get(f"/v1/{name}/plan", name=f"plan_{name}", openapi_extra=describe(operation.options))(make_plan)
        return run

    return {f"/v1/{operation.name}": add(operation) for operation in OPERATIONS}


def _with_shared(engine: Engine, job: JobRequest, headers: dict[str, str], held: ExitStack) -> JobRequest:
    source, target = (
        held.enter_context(engine.segments.part(job.tenant.name, headers[name])) if name in headers else None
        for name in (_INPUT, _OUTPUT)
    )
    if source and (job.options.source_option or job.options.dtype is None or job.options.lines):
        raise Problem("invalid_option", "Shared memory holds raw items. Give dtype, and no other source.")
    return job._replace(shared_input=source, shared_output=target)
