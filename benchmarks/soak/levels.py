"""What an idle server holds."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.soak.target import HOST_BYTES, Target

_MIB = 1 << 20
_SETTLE_SECONDS = 15
# The worker gives its blocks back about a second after its last job.
_CARD_SECONDS = 2.5
# The worker, four helpers for one tenant and two for its small tables, and one more of each for the others.
_MOST_CHILDREN = 9


class Level(NamedTuple):
    value: float
    may_grow: float | None = None
    at_most: float | None = None


def read(target: Target) -> dict[str, Level]:
    """The pool of helpers, and allocators, grow with the busiest moment so far: hence the allowances."""
    target.wait_ready()
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        status = target.get("/v1/status")
        host, device = (status["memory"][name]["used_bytes"] for name in ("host", "device"))
        cached = status["memory"]["device"]["cached_bytes"]
        if not (host or device or cached or status["queue"]["depth"]) or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    on_card = status["device"]["kind"] == "cuda"
    time.sleep(_CARD_SECONDS if on_card else 0.2)
    server, worker = target.process, psutil.Process(status["worker"]["pid"])
    files = {path: path.stat().st_size for path in target.state.rglob("*") if path.is_file()}
    aside = [path for path in files if path.parent.name == "set-aside"]
    data = [path for path in files if path.parent != target.state and path not in aside]
    levels = {
        "Places in the queue": Level(status["queue"]["depth"], at_most=0),
        "Host budget in use, bytes": Level(host, at_most=0),
        "Device budget in use, bytes": Level(device, at_most=0),
        "Datasets on the card, bytes": Level(cached, at_most=0),
        "Server's own memory, MiB": Level(_own_mib(server), may_grow=48),
        "Worker's own memory, MiB": Level(_own_mib(worker), may_grow=128),
        "Worker's descriptors": Level(worker.num_fds(), may_grow=4),
        "Worker's mapped segments": Level(
            Path(f"/proc/{worker.pid}/maps").read_text().count("memfd:sortyard "), at_most=0
        ),
        "Warm pages of the arena, MiB": Level(_arena_mib(server), at_most=HOST_BYTES / _MIB),
        "Child processes": Level(len(server.children(recursive=True)), at_most=_MOST_CHILDREN),
        "Server's descriptors": Level(server.num_fds(), may_grow=12),
        "Server's threads": Level(server.num_threads(), may_grow=0),
        "Files of jobs and datasets": Level(len(data), at_most=0),
        # A kill between a file's last step and its catalogue row leaves a whole file, which a start never deletes.
        "Files set aside after kills": Level(len(aside), may_grow=0),
        "State folder, MiB": Level(sum(files.values()) / _MIB, may_grow=8),
    }
    if on_card and (used := _card_mib()) is not None:
        levels["Device memory by nvidia-smi, MiB"] = Level(used, may_grow=128)
    return levels


def _own_mib(process: psutil.Process) -> float:
    """Without mapped files and the arena, whose freed pages stay warm on purpose."""
    return int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def _arena_mib(process: psutil.Process) -> float:
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            if "sortyard-arena" in os.readlink(descriptor):
                return descriptor.stat().st_blocks * 512 / _MIB
    raise RuntimeError("the server has no arena")


def _card_mib() -> int | None:
    """Of all the cards and all their users: in a container, nvidia-smi cannot tell processes apart."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return sum(map(int, subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.split()))
    return None
