"""Answers that are sent from the arena."""

import asyncio
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gpu.memory.units import KIB
from service.arena import Lease
from service.errors import ClientGone

_CHUNK = 256 * KIB


class Piece(NamedTuple):
    lease: Lease
    start: int
    stop: int


class LeaseResponse(Response):
    """Holds its lease until the last byte is sent, the caller leaves, or it stops reading."""

    def __init__(self, piece: Piece, headers: dict[str, str], timeout: float, status_code: int = 200) -> None:
        super().__init__(None, status_code, headers | {"content-length": str(piece.stop - piece.start)})
        self._piece = piece
        self._timeout = timeout
        piece.lease.retain()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease, start, stop = self._piece
        with lease:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                    # Chunks are copied, since the server may keep one after the lease has ended.
                    while stop - start > _CHUNK:
                        chunk = bytes(lease.view[start : start + _CHUNK])
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                        start += _CHUNK
                        deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
                        await asyncio.sleep(0)  # `send` does not yield while the socket keeps up
                    await send({"type": "http.response.body", "body": bytes(lease.view[start:stop])})
            except TimeoutError:
                raise ClientGone from None
