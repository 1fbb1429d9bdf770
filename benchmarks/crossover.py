"""From what size a call beats sorting in process, on loopback and, by calculation, on slower links."""

from functools import partial
from pathlib import Path

import numpy as np

import sortyard
from benchmarks.report import check, heading, milliseconds, row, timed
from benchmarks.server import serving

_GIGABITS = [100, 10, 1]


def _on_link(loopback: float, count: int, gigabits: int) -> float:
    """Pessimistic: the link's time for input and output is added to the whole loopback time."""
    return loopback + 2 * 4 * count * 8 / (gigabits * 1e9)


def run(most: int, plot: Path | None) -> None:
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, most, np.int32)
    counts = [1 << power for power in range(10, most.bit_length()) if power % 2 == 0 or 20 < power < 24]
    links = [f"{gigabits} Gbit/s (calculated)" for gigabits in _GIGABITS]
    heading("Sorting int32, ms", "Items", "NumPy", "Sortyard, loopback", *links)
    table = []
    with serving() as url, sortyard.Client(url) as client:
        for count in counts:
            repeats = min(50, max(3, (1 << 24) // count))
            ours, result = timed(partial(client.sort, keys[:count]), repeats)
            theirs, expected = timed(partial(np.sort, keys[:count]), repeats if count < 1 << 25 else 1, warm_up=False)
            check(np.array_equal(result, expected), f"a sort of {count}")
            table.append([theirs, ours, *(_on_link(ours, count, gigabits) for gigabits in _GIGABITS)])
            row([f"2^{count.bit_length() - 1}", *map(milliseconds, table[-1])])
    if plot:
        _draw(counts, table, ["loopback (measured)", *links], plot)


def _draw(counts: list[int], table: list[list[float]], labels: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for position, label in enumerate(labels, 1):
        axes.plot(counts, [times[0] / times[position] for times in table], "o-" if position == 1 else "--", label=label)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="int32 items", ylabel="times as fast as numpy.sort")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
