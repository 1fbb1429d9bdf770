"""Describes routes that read their own query and body.

Left to FastAPI, a declared body would be read, whole and outside the budget, before any check.
"""

from typing import Any

from fastapi import FastAPI

from service.errors import MEDIA_TYPE, STATUSES
from service.formats.media import MEDIA_TYPES
from service.options import Query

BINARY = {"schema": {"type": "string", "format": "binary"}}
DATA = {
    media_type: {"schema": {}, "example": [3, 1, 2]} if name == "json" else BINARY
    for name, media_type in MEDIA_TYPES.items()
}
_PROBLEM = {
    "type": "object",
    "required": ["status", "code", "detail"],
    "properties": {
        "status": {"type": "integer"},
        "code": {"type": "string", "enum": list(STATUSES)},
        "detail": {"type": "string", "description": "The cause and the remedy."},
    },
}


def describe(query: type[Query] = Query, body: Any = None, answer: Any = None) -> dict[str, Any]:
    parameters = []
    for name, field in query.model_json_schema().get("properties", {}).items():
        schema = field.get("anyOf", [field])[0]
        schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
        if schema.get("type") == "array":
            schema.pop("default", None)
        if schema.get("type") == "string" and "default" in schema:
            schema["default"] = str(schema["default"])
        parameters.append({"name": name, "in": "query", "description": field.get("description", ""), "schema": schema})
    problem = {"description": "An error", "content": {MEDIA_TYPE: {"schema": _PROBLEM}}}
    operation: dict[str, Any] = {"parameters": parameters, "responses": {"default": problem}}
    operation["security"] = [{"key": []}, {}]
    if body:
        operation["requestBody"] = {"content": body}
    if answer:
        # The page asks for the first type listed, and a wildcard keeps the input's format.
        operation["responses"]["200"] = {"content": {"*/*": {}} | answer}
    return operation


def declare_api_key(app: FastAPI) -> None:
    generate = app.openapi

    def with_key() -> dict[str, Any]:
        document = generate()
        document.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document

    app.openapi = with_key  # type: ignore[method-assign]
