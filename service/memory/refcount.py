"""Resources that must outlive a cancelled request while a thread or process still uses them."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, Self, TypeVar

T = TypeVar("T")
H = TypeVar("H", bound="Held")


class Held:  # no ABC, which would slow each `isinstance`
    """Freed when its last holder releases it. Only the event loop's thread counts holders."""

    _holders = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def retain(self) -> Self:
        assert self._holders > 0, "it is freed already"
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._free()

    @abstractmethod
    def _free(self) -> None: ...


def hold_until(done: asyncio.Future[Any], *resources: Held) -> None:
    for resource in resources:
        resource.retain()

    def release(_: object) -> None:
        if not done.cancelled():
            done.exception()  # marks it as seen: its waiter may be gone
        for resource in resources:
            resource.release()

    done.add_done_callback(release)


async def to_its_end(work: Awaitable[T], *resources: Held) -> T:
    """The work goes on, and keeps its resources, even if the caller is cancelled."""
    done = asyncio.ensure_future(work)
    hold_until(done, *resources)
    return await asyncio.shield(done)


async def in_thread(work: Callable[[], T], *resources: Held, pool: Executor | None = None) -> T:
    return await to_its_end(asyncio.get_running_loop().run_in_executor(pool, work), *resources)


async def opened_in_thread(opener: Callable[[], H]) -> H:
    """If the caller is cancelled meanwhile, what was opened is released."""
    opening = asyncio.get_running_loop().run_in_executor(None, opener)
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        opening.add_done_callback(lambda _: None if opening.exception() else opening.result().release())
        raise
