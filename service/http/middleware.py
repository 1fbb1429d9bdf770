"""What every request passes: a request id, the key check, and errors turned into problems."""

import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from random import getrandbits

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpu.logs import current_request
from service.core.errors import MEDIA_TYPE, ClientGone, Problem
from service.core.tenants import current_tenant
from service.engine.engine import Engine
from service.http.auth import SCRAPER, Keys
from service.http.recent import RecentRequests
from service.http.request_log import PROBES, log_access, record_request
from service.memory.admission import Claim, current_claim

ASSETS = "/docs/assets"
# A browser cannot send a key when it opens a page, and the page holds no data.
_OPEN_PATHS = PROBES | {"", "/", "/docs", "/openapi.json"}
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)

Endpoint = Callable[[Request], Awaitable[Response]]


class Middleware:
    """POSTs to the paths in `fast_routes` skip FastAPI's routing, which costs a third of a small job."""

    def __init__(
        self,
        app: ASGIApp,
        engine: Engine,
        keys: Keys,
        recent: RecentRequests,
        fast_routes: dict[str, Endpoint],
        routes: list[BaseRoute],
    ) -> None:
        self._app, self._keys, self._logs_access = app, keys, engine.settings.access_log
        self._readiness, self._metrics, self._tenants = engine.readiness, engine.metrics, engine.tenants
        self._arena, self._recent = engine.arena, recent
        self._fast_routes = fast_routes
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = scope["header_map"] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        request_id = headers.get("x-request-id")
        if not request_id or not _REQUEST_ID.fullmatch(request_id):
            request_id = f"{getrandbits(64):016x}"
        current_request.set(request_id)
        started, body_withheld = False, "expect" in headers

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started, scope["status"] = True, message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        async def receive_after_continue() -> Message:
            nonlocal body_withheld
            body_withheld = False
            return await receive()

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        since, problem, is_answered = time.perf_counter(), None, False
        self._readiness.open_requests += 1
        try:
            await self._route(path, scope, receive_after_continue if body_withheld else receive, send_with_id)
            is_answered = True
        except ClientGone:
            pass
        except Exception as error:
            problem = error if isinstance(error, Problem) else _internal(error)
            if not started:
                await _send_problem(problem, body_withheld, send_with_id)
        finally:
            self._readiness.open_requests -= 1
            self._arena.expect_no_more()
            route, seconds = self._template(path, scope), time.perf_counter() - since
            record_request(self._metrics, scope, route, seconds, problem, is_answered)
            # An asynchronous job has a record of its own.
            if route in self._fast_routes and "owner" in scope and scope.get("status", 202) != 202:
                self._recent.note(scope["owner"], route, scope["query_string"], scope["status"], problem, seconds)
            if self._logs_access:
                log_access(scope, route, seconds, problem)
            # Its traceback holds this frame, and with it the job's buffers until the next collection.
            problem = None

    def _template(self, path: str, scope: Scope) -> str:
        """Never a path of the caller's own making, so that there are only so many."""
        if path in self._fast_routes:
            return path
        if path.startswith(ASSETS + "/"):
            return ASSETS
        # A request that was refused for its key has not been routed.
        route = scope.get("route") or next((one for one in self._routes if one.matches(scope)[0] != Match.NONE), None)
        return getattr(route, "path", "unmatched")

    async def _route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        if "refusal" in scope:
            raise scope["refusal"]
        if len(scope["header_map"]) < len(scope["headers"]):
            _join_repeated_headers(scope)
        if path not in _OPEN_PATHS and not path.startswith(ASSETS + "/"):
            scope["owner"] = self._keys.owner(scope["header_map"].get("authorization", ""))
            if scope["owner"] == SCRAPER and path != "/metrics":
                raise Problem("forbidden", f"The key named {SCRAPER} only reads /metrics. Use another.")
            current_tenant.set(self._tenants[scope["owner"]])
            current_claim.set(Claim(self._arena.admission, scope["owner"]))
        endpoint = self._fast_routes.get(path) if scope["method"] == "POST" else None
        app = await endpoint(Request(scope, receive)) if endpoint else self._app
        await app(scope, receive, send)


def _join_repeated_headers(scope: Scope) -> None:
    """Repeated headers mean the list of their values (RFC 9110, 5.3). A plain copy adds nothing."""
    values: dict[str, list[str]] = {}
    for name, value in dict.fromkeys(map(tuple, scope["headers"])):
        values.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    for name in "Content-Type", "Idempotency-Key":
        if len(values.get(name.lower(), ())) > 1:
            raise Problem("malformed_input", f"The request has {name} headers that differ. Send one.")
    scope["header_map"].update((name, ", ".join(parts)) for name, parts in values.items())


def _internal(cause: Exception) -> Problem:
    problem = Problem("internal", "The server hit a fault of its own. Report it with the X-Request-Id.")
    problem.__cause__ = cause
    return problem


async def _send_problem(problem: Problem, body_withheld: bool, send: Send) -> None:
    body = problem.body()
    headers = problem.headers | {"content-type": MEDIA_TYPE, "content-length": str(len(body))}
    # Otherwise the rest of the body is read and dropped, for clients that send all before they look.
    if body_withheld or problem.code == "upload_timeout":
        headers["connection"] = "close"
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    with suppress(OSError):
        await send({"type": "http.response.start", "status": problem.status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})
