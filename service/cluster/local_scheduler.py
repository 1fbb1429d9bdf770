"""The scheduler of a local cluster, which ends with the server."""

import asyncio
import os
from contextlib import suppress

from distributed import Scheduler

from gpu.channel import ParentChannel
from gpu.child import become_child
from service.cluster import dask_setup
from service.cluster import messages as m
from service.cluster.security import is_tls_configured, security_for


async def _serve(channel: ParentChannel[m.Listening]) -> None:
    protocol = "tls" if is_tls_configured() else "tcp"
    scheduler = await Scheduler(
        host="127.0.0.1",
        port=0,
        protocol=protocol,
        security=security_for(f"{protocol}://", "scheduler"),
        dashboard=False,
        dashboard_address="127.0.0.1:0",
    )
    channel.send(m.Listening(scheduler.address))
    ends = [asyncio.create_task(asyncio.to_thread(_outlive, channel)), asyncio.create_task(scheduler.finished())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    os._exit(1)


def _outlive(channel: ParentChannel[m.Listening]) -> None:
    with suppress(ConnectionError):
        channel.receive()


def main() -> None:
    become_child()
    dask_setup.configure()
    asyncio.run(_serve(ParentChannel(m.Listening)))


if __name__ == "__main__":
    main()
