"""The status page. Its style and script are sent inside it, so it needs no other URL under any root path."""

import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from fastapi import FastAPI, Request, Response

from service.formats.registry import FORMATS
from service.http.openapi import describe
from service.http.recent import RecentRequest, RecentRequests
from service.operations.options import Query, parse_query


def add_routes(app: FastAPI, recent: RecentRequests) -> None:
    folder = files("service.http") / "page"
    *titles, last = dict.fromkeys(format.title for format in FORMATS.values() if format.name not in ("raw", "lines"))
    page = (folder / "index.html").read_text("utf-8").replace("<!-- formats -->", f"{', '.join(titles)} or {last}")
    text_tables = [format for format in FORMATS.values() if format.is_text and format.only_tables and format.extensions]
    types = json.dumps(
        [(extension[1:], format.media_type) for format in text_tables for extension in format.extensions]
    )
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    policy += ["frame-ancestors 'none'", "require-trusted-types-for 'script'"]
    for tag, name in ("style", "page.css"), ("script", "page.js"):
        text = (folder / name).read_text("utf-8").replace("/* filled in by the server */", types)
        page = page.replace(f"></{tag}>", f">{text}</{tag}>")
        policy.append(f"{tag}-src 'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'")
    headers = {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }

    @app.get("/", include_in_schema=False)
    async def status_page() -> Response:
        return Response(page, headers=headers, media_type="text/html")

    @app.get("/v1/requests", openapi_extra=describe())
    async def recent_requests(request: Request) -> list[RecentRequest]:
        """The caller's last few operations that were not asynchronous, and its last few that failed, oldest first."""
        parse_query(Query, request.scope["query_string"])
        return recent.of(request.scope["owner"])
