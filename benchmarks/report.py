"""Timing, and tables in Markdown."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

QUANTILES = [0.01, 0.25, 0.5, 0.75, 0.99]


def timed(work: Callable[[], T], repeats: int, warm_up: bool = True) -> tuple[float, T]:
    """The median seconds, and the last result. Freeing a result is not timed."""
    results = [work()] if warm_up else []
    seconds = []
    for _ in range(repeats):
        results.clear()
        started = time.perf_counter()
        results.append(work())
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), results[0]


def check(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"results differ: {what}")


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value = seconds * 1000
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
