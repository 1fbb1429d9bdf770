"""Puts the routes on a service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from service.app.service import Service
from service.core.errors import Problem, quote
from service.http.middleware import ASSETS, Middleware
from service.http.openapi import declare_api_key
from service.http.recent import RecentRequests
from service.http.routes import compute, datasets, health, jobs, page
from sortyard import __version__


class Routes(NamedTuple):
    app: FastAPI
    with_fast_path: ASGIApp  # the same, but the operations' routes skip FastAPI's middleware too


def build_routes(service: Service, starts_service: bool) -> Routes:
    settings, engine = service.settings, service.engine

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service.running():
            service.resume_jobs()
            await engine.wait_started()
            yield

    # The page's scripts are served from here, since GPU hosts often cannot reach a CDN.
    app = FastAPIOffline(
        title="Sortyard",
        summary="Sort and scan on the GPU. The body is the data and the query holds the options.",
        version=__version__,
        lifespan=lifespan if starts_service else None,
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
        static_url=ASSETS,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )
    fast_routes = compute.add_routes(app, engine, service.runner_for, service.jobs)
    datasets.add_routes(app, engine)
    jobs.add_routes(app, engine, service.jobs)
    health.add_routes(app, engine, service.cluster)
    page.add_routes(app, recent := RecentRequests())
    for head in [copy(route) for route in app.routes if isinstance(route, APIRoute) and route.methods == {"GET"}]:
        head.methods, head.include_in_schema = {"HEAD"}, False
        app.routes.append(head)
    declare_api_key(app)
    app.add_exception_handler(HTTPException, _routing_problem)
    app.add_middleware(
        Middleware, engine=engine, keys=service.keys, recent=recent, fast_routes=fast_routes, routes=app.routes
    )
    direct = Middleware(app, engine, service.keys, recent, fast_routes, app.routes)
    fast_paths = {(settings.root_path or "") + path for path in fast_routes}

    async def with_fast_path(scope: Scope, receive: Receive, send: Send) -> None:
        is_fast = scope.get("method") == "POST" and scope["path"] in fast_paths
        await (direct if is_fast else app)(scope, receive, send)

    return Routes(app, with_fast_path)


async def _routing_problem(request: Request, error: Exception) -> Response:
    path = quote(request.scope["path"])
    if isinstance(error, HTTPException) and error.status_code == 405:
        problem = Problem("method_not_allowed", f"{path} does not take {request.method}. See /docs.")
        routes = (one for one in request.app.routes if one.matches(request.scope)[0] == Match.PARTIAL)
        methods = {method for one in routes if isinstance(one, Route) for method in one.methods or ()}
        problem.headers["Allow"] = ", ".join(sorted(methods or {"GET", "HEAD"}))  # the assets have no routes
        raise problem
    raise Problem("not_found", f"There is nothing at {path}. See /docs for the routes.")
