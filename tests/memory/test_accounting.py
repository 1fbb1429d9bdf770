"""The pieces that budgets rest on, tested alone."""

import asyncio
import mmap
import os
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu.cpu.backend import CpuBackend
from gpu.executor import Executor
from gpu.memory.allocator import CheckedAllocator, Need
from gpu.memory.host import HostMemory
from gpu.messages import WorkerJob
from gpu.places import Generated, packed
from gpu.planning import need
from gpu.program import Program
from gpu.tasks import Scan, Sort, SortKey
from gpu.window import Window
from service.core.errors import Problem
from service.memory import arena as arena_module
from service.memory.arena import Arena
from service.memory.spans import Spans
from service.workers.process import Child

MIB = 1 << 20


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(0, 30))), st.integers(0, 30))
def test_spans_behave_like_a_set(changes, start):
    spans, model = Spans(), set()
    for add, low, high in changes:
        (spans.add if add else spans.remove)(low, high)
        (model.update if add else model.difference_update)(range(low, high))

    def members(ranges):
        return [value for span in ranges for value in range(*span)]

    assert (members(spans), spans.size) == (sorted(model), len(model))
    assert len(list(spans)) == sum(value - 1 not in model for value in model)
    assert members(spans.gaps(start, 25)) == sorted(set(range(start, 25)) - model)
    assert members(spans.within(start, 25)) == sorted(set(range(start, 25)) & model)
    assert sorted(members(spans.highest(start))) == sorted(sorted(model, reverse=True)[:start])


def machine(root, files):
    for name, text in ({"proc/meminfo": "MemTotal: 1000000 kB\nMemAvailable: 800000 kB\n"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return HostMemory(root)


def test_a_parent_cgroups_limit_counts(tmp_path):
    host = machine(
        tmp_path,
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/app/memory.events": "oom 3\noom_kill 2\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.current": "4000\n",
            "sys/fs/cgroup/pod/memory.stat": "shmem 900\ninactive_file 300\n",
        },
    )
    assert (host.total_bytes(), host.free_bytes(), host.oom_kills()) == (5000, 1300, 2)


def test_cgroup_v1_in_a_container_and_over_its_limit(tmp_path):
    host = machine(
        tmp_path,
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "6000\n",
        },
    )
    assert (host.total_bytes(), host.free_bytes()) == (5000, 0)


def test_the_arena_checks_what_is_really_free_and_returns_idle_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(arena_module, "_WARM_SECONDS", 0)
    unpinned = []

    async def unpin(spans):
        assert os.fstat(arena.fd).st_blocks, "pages must outlive their pins"
        unpinned.extend(spans)

    async def scenario():
        with pytest.raises(Problem) as refusal:
            await arena.lease(25 * MIB)
        assert refusal.value.fields["available_bytes"] == 24 * MIB and arena.used_bytes == 0
        [lease] = await arena.lease(8 * MIB)
        assert os.fstat(arena.fd).st_blocks * 512 == 8 * MIB
        lease.release()
        await arena.release_spare()
        await arena.release_spare()
        assert (os.fstat(arena.fd).st_blocks, unpinned) == (0, [(0, 8 * MIB)])

    arena = Arena(
        machine(tmp_path, {"proc/meminfo": "MemTotal: 1000000 kB\nMemAvailable: 40960 kB\n"}),
        SimpleNamespace(unpin=unpin, pin=id),
    )
    arena.admission.limit = 100 * MIB
    asyncio.run(scenario())
    arena.close()


def test_a_burst_of_small_leases_looks_at_the_host_once(tmp_path, monkeypatch):
    async def scenario():
        leases = [lease for [lease] in await asyncio.gather(*(arena.lease(4000) for _ in range(64)))]
        assert len({lease.offset for lease in leases}) == 64
        assert os.fstat(arena.fd).st_blocks * 512 == arena.used_bytes == 64 * mmap.PAGESIZE

    host, looks = machine(tmp_path, {"proc/meminfo": "MemTotal: 4000000 kB\nMemAvailable: 3000000 kB\n"}), []
    arena, free_bytes = Arena(host, SimpleNamespace()), host.free_bytes
    monkeypatch.setattr(host, "free_bytes", lambda: looks.append(1) or free_bytes())
    monkeypatch.setattr("service.memory.arena._LOOK_SECONDS", 60)
    arena.admission.limit = 100 * MIB
    asyncio.run(scenario())
    arena.close()
    assert len(looks) == 1


@pytest.mark.parametrize("kernel_did_it", [False, True])
def test_a_kill_for_memory_is_told_from_other_kills(monkeypatch, kernel_did_it):
    async def scenario():
        child = await Child.spawn("gpu.worker", 0, int, print)
        kills = HostMemory().oom_kills()
        monkeypatch.setattr(HostMemory, "oom_kills", lambda _: kills + kernel_did_it)
        os.kill(child.pid, 9)
        await child.exited
        return child.killed_for_memory

    assert asyncio.run(scenario()) == kernel_did_it


COUNT = 1_000_000
FLAT = {"shape": (COUNT,)}
TASKS = [
    Sort(columns=("<f8",), keys=(SortKey(0, descending=True),), returned=(0,), **FLAT),
    Sort(columns=(">i2",), shape=(1000, 1000), fortran=True, keys=(SortKey(0),), returned=(0,), indices=True),
    Sort(columns=("|i1", "<f8"), keys=(SortKey(0), SortKey(1)), returned=(0, 1), **FLAT),
    Sort(columns=("<f8",), keys=(SortKey(0),), returned=(0,), indices=True, limit=COUNT // 4, **FLAT),
    Sort(columns=("<f8",), shape=(3, COUNT // 3), axis=0, keys=(SortKey(0),), returned=(0,), indices=True),
    Scan(columns=("<i8",), shape=(COUNT, 1), axis=1, op="max", out_dtype="<i8", exclusive=True),
    Scan(columns=("<i8",), op="prod", out_dtype="<i1", wrap=True, reverse=True, **FLAT),
    Scan(columns=("<f2", "|b1"), op="min", out_dtype="<f8", exclusive=True, **FLAT),
    Scan(columns=("<f4",), op="sum", out_dtype="<f8", assembled=True, window=Window(COUNT - 1, 10, -7), **FLAT),
    Sort(columns=("|V12",), keys=(SortKey(0, field=(1, ">f8")),), returned=(0,), **FLAT),
]


@pytest.mark.parametrize("task", TASKS)
def test_numpy_stays_within_the_plan(task):
    arena = mmap.mmap(-1, 32 * MIB)
    arena[: 16 * MIB] = np.random.default_rng(0).bytes(16 * MIB)
    backend = CpuBackend(arena)
    tracemalloc.start()
    try:
        sources = [Generated("random", task.columns[0])] if task.assembled else packed(task.column_sizes, 0)
        job = WorkerJob(1, Program.of(task).encoded, sources, packed(task.result_sizes, 16 * MIB), 1 << 30)
        Executor(backend, arena).execute(job, lambda stage: None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak <= need(Program.of(task), backend.device).device_bytes


def test_small_jobs_do_not_keep_a_large_block_alive(monkeypatch):
    source = CpuBackend(None).memory
    source.keep_bytes = 1 << 40
    allocator = CheckedAllocator(source, 1 << 40)
    for clock, size, kept in [(0, 64, 64), (0.5, 2, 64), (0.9, 40, 64), (1.5, 2, 64), (2, 2, 0)]:
        monkeypatch.setattr(time, "monotonic", lambda clock=clock: clock)
        with allocator.lend(Need(size * MIB, size * MIB)):
            pass
        allocator.trim_if_stale()
        assert allocator.kept_bytes == kept * MIB
