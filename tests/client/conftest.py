import asyncio

import pytest

import sortyard
from sortyard import _retry


class Awaited:
    """An AsyncClient behind Client's interface, so that one suite tests both."""

    def __init__(self, *args, **kwargs):
        self._runner, self._is_closed = asyncio.Runner(), False
        self._client = sortyard.AsyncClient(*args, **kwargs)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(getattr(self._client, name)(*args, **kwargs))

    def close(self):
        if not self._is_closed:
            self.aclose()
            self._runner.close()
        self._is_closed = True


@pytest.fixture(params=[sortyard.Client, Awaited])
def connect(request, monkeypatch):
    monkeypatch.setattr(_retry, "_LONGEST_DELAY", 0.1)
    opened = []
    yield lambda *args, **kwargs: opened.append(request.param(*args, **kwargs)) or opened[-1]
    for client in opened:
        client.close()
