"""The least that FastAPI can do with a body, as the yardstick for small requests."""

from fastapi import FastAPI, Request, Response

app = FastAPI()


@app.post("/echo")
async def echo(request: Request) -> Response:
    return Response(await request.body())


@app.get("/readyz")
async def ready() -> None:
    """Lets the benchmark wait for it as it waits for Sortyard."""
