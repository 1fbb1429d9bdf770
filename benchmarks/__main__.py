import argparse
from importlib.util import find_spec
from pathlib import Path

from benchmarks import crossover, end_to_end, large_files, sharing, spilling, startup
from benchmarks.tables import numeric, real
from benchmarks.tables.workloads import ON_THE_CPU, REAL

_PARTS = ["startup", "end-to-end", "crossover", "card", "quick", "stream", "spill", "files", "cluster"]
_PARTS += ["tables", "cpu-tables", "numeric-tables", "after-sorting", "card-after-sorting", "sharing"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Sortyard beside its peers.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--log2-items", type=int, default=28, help="scales every size")
    parser.add_argument("--plot", type=Path, help="draw the crossover into this PNG file")
    arguments = parser.parse_args()
    count = 1 << arguments.log2_items
    if "startup" in arguments.only:
        startup.run()
    if "end-to-end" in arguments.only:
        end_to_end.run(count)
    if "crossover" in arguments.only:
        crossover.run(count, arguments.plot)
    failed = []
    with real.bench() as bench:
        if "tables" in arguments.only:
            failed += real.run(bench, [workload.scaled(count / 2**28) for workload in REAL])
        if "cpu-tables" in arguments.only:
            failed += real.run_on_the_cpu(bench, [workload.scaled(count / 2**28) for workload in ON_THE_CPU])
    if "numeric-tables" in arguments.only:
        numeric.run(50_000_000 * count >> 28)
    if "after-sorting" in arguments.only:
        from benchmarks import after_sorting

        after_sorting.run(count)
    if "sharing" in arguments.only:
        for part in sharing.PARTS.values():
            part(count)
    if "stream" in arguments.only:
        spilling.stream(count << 12)
    if "spill" in arguments.only:
        spilling.pairs(10**9 * count >> 28)
    if "files" in arguments.only:
        large_files.run(count << 6)
    if "cluster" in arguments.only:
        from benchmarks import cluster

        cluster.run(count << 6)
    if {"card", "card-after-sorting", "quick"} & set(arguments.only) and not all(map(find_spec, ["cupy", "torch"])):
        raise SystemExit("the card's parts need a GPU, and CuPy, cuda-cccl and PyTorch installed")
    if "quick" in arguments.only:
        from benchmarks import quick

        quick.run()
    if "card" in arguments.only:
        from benchmarks import card

        card.run(count)
    if "card-after-sorting" in arguments.only:
        from benchmarks import card_after_sorting

        card_after_sorting.run(count)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
