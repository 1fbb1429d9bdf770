"""Answers that are sent from the arena or from a file."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gpu.memory.units import KIB
from service import direct
from service.content import Content
from service.errors import ClientGone
from service.storage.dataset import Description

_CHUNK = 256 * KIB


def created(request: Request, dataset: Description, headers: dict[str, str] | None = None) -> Response:
    location = {"location": f"{request.scope.get('root_path', '')}/v1/datasets/{dataset.id}"}
    return Response(dataset.model_dump_json(), 201, location | (headers or {}), "application/json")


class ContentResponse(Response):
    """Holds its content until the last byte is sent, the caller leaves, or it stops reading."""

    def __init__(self, content: Content, headers: dict[str, str], timeout: float, part: range | None = None) -> None:
        self._part = range(content.size) if part is None else part
        super().__init__(None, 200 if part is None else 206, headers | {"content-length": str(len(self._part))})
        self._content = content.retain()
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, stop = self._part.start, self._part.stop
        with self._content as content:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                    while stop - start > _CHUNK:
                        deadline.reschedule(None)
                        await asyncio.sleep(0)  # `send` does not yield while the socket keeps up
                        start += await self._send_directly(scope, start, stop)
                        deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
                        if stop - start > _CHUNK:
                            chunk = await content.read(start, _CHUNK)
                            await send({"type": "http.response.body", "body": chunk, "more_body": True})
                            start += _CHUNK
                    await send({"type": "http.response.body", "body": await content.read(start, stop - start)})
            except TimeoutError:
                direct.hang_up(scope)
                raise ClientGone from None

    async def _send_directly(self, scope: Scope, start: int, stop: int) -> int:
        link = direct.borrow(scope, self._timeout)
        if link is None:
            return 0
        # The last byte goes from the loop, so the memory is free before the caller can ask again.
        content, last = self._content, stop - 1
        with link:
            await link.send(lambda socket, done: content.send_some(socket, start + done, last), last - start, content)
        return last - start
