"""How much host memory this process can really have, container limits included."""

import ctypes
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpu import cgroups
from gpu.memory.units import KIB

madvise = ctypes.CDLL(None).madvise  # unlike `mmap.madvise`, it lets go of the GIL
madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    cache_keys: tuple[str, str]  # page cache that the kernel drops before it kills
    events: str


_V1 = _CgroupFiles(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    "memory.oom_control",
)
_V2 = _CgroupFiles("memory.max", "memory.current", ("inactive_file", "active_file"), "memory.events")


def _number(path: Path) -> int | None:
    text = cgroups.read(path).strip()
    return int(text) if text.isdigit() else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in cgroups.read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


class HostMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def total_bytes(self) -> int:
        return min([self._meminfo("MemTotal"), *(limit for limit, _, _ in self._limits())])

    def free_bytes(self) -> int:
        free = self._meminfo("MemAvailable")
        for limit, folder, files in self._limits():
            stat = _table(folder / "memory.stat")
            cache = sum(stat.get(key, 0) for key in files.cache_keys)
            free = min(free, limit - (_number(folder / files.usage) or 0) + cache)
        return max(free, 0)

    def oom_kills(self) -> int:
        """A count that rises whenever the kernel kills one of our neighbours for memory."""
        for folder, files in self._cgroups:
            if (kills := _table(folder / files.events).get("oom_kill")) is not None:
                return kills
        return _table(self._root / "proc/vmstat").get("oom_kill", 0)

    def _meminfo(self, key: str) -> int:
        return _table(self._root / "proc/meminfo")[key] * KIB

    def _limits(self) -> Iterator[tuple[int, Path, _CgroupFiles]]:
        for folder, files in self._cgroups:
            limit = _number(folder / files.limit)
            if limit is not None and limit < 2**62:  # version 1 spells "no limit" as a huge one
                yield limit, folder, files

    @cached_property
    def _cgroups(self) -> list[tuple[Path, _CgroupFiles]]:
        found = ((folder, _V1 if version == 1 else _V2) for folder, version in cgroups.folders("memory", self._root))
        return [(folder, files) for folder, files in found if (folder / files.limit).exists()]
