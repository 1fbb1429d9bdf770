"""The HTTP service. Internal, apart from `create_app`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app"]


def create_app() -> "FastAPI":
    """An ASGI app, set up from the `SORTYARD_` variables. Its start-up waits for the worker."""
    # Imported late, so that helper processes can use this package without FastAPI.
    from service.app import build_routes
    from service.runtime import Runtime
    from service.settings import Settings

    return build_routes(Runtime(Settings()), starts_runtime=True).app
