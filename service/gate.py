"""What every request passes: a request id, the key check, and errors turned into problems."""

import logging
import re
from contextlib import suppress
from os import urandom

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.errors import MEDIA_TYPE, ClientGone, Problem
from service.runtime import Runtime

log = logging.getLogger("sortyard")

ASSETS = "/docs/assets"
# A browser cannot send a key when it opens a page, and the page holds no data.
_OPEN_PATHS = frozenset(["/healthz", "/readyz", "/docs", "/openapi.json"])
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")


class Gate:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = urandom(8).hex().encode()
        started, body_withheld = False, b"expect" in headers

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        async def receive_after_continue() -> Message:
            nonlocal body_withheld
            body_withheld = False
            return await receive()

        self._runtime.open_requests += 1
        try:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path not in _OPEN_PATHS and not path.startswith(ASSETS + "/"):
                scope["owner"] = self._runtime.keys.owner(headers.get(b"authorization", b""))
            await self._app(scope, receive_after_continue if body_withheld else receive, send_with_id)
        except ClientGone:
            pass
        except Exception as error:
            if not isinstance(error, Problem):
                log.exception("request %s failed", request_id.decode())
                error = Problem("internal", "The server hit a fault of its own. Report it with the X-Request-Id.")
            if not started:
                await _send_problem(error, body_withheld, send_with_id)
        finally:
            self._runtime.open_requests -= 1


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
