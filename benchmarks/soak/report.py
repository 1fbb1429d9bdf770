"""The figures, in Markdown, and the verdict."""

from benchmarks.soak.ledger import Ledger
from benchmarks.soak.levels import Level

_LEAST_SHARE = 0.9
_COUNTING = """\
Every job that fits counts as admitted, unless it was refused with 429 or 503 or its own caller cancelled or left it.
It succeeds only if its answer is right. A synchronous job is never sent twice, so one that is cut off by a kill of the
service fails, as does one that gets a retryable 507. An asynchronous job counts once, by its result."""


def show(title: str, ledger: Ledger, readings: list[dict[str, Level]]) -> bool:
    """Returns whether the run passed."""
    total = ledger.total()
    share = ledger.admitted["succeeded"] / max(total, 1)
    passed = share >= _LEAST_SHARE and not any(ledger.faults.values()) and len(readings) == 2
    print(f"{title}\n\n| Measure | Found | Must be |\n|---|---|---|\n| Admitted jobs that fit | {total:,} | |")
    print(f"| Share that succeeded | {share:.2%} | at least {_LEAST_SHARE:.0%}{_mark(share >= _LEAST_SHARE)} |")
    for how, count in ledger.admitted.most_common():
        print(f"| Of them: {how} | {count:,} | |")
    for event, count in sorted(ledger.events.items()):
        print(f"| {event} | {count:,} | |")
    for fault, details in ledger.faults.items():
        print(f"| {fault} | {len(details):,} | 0{_mark(not details)} |")
    print(f"\n{_COUNTING}")
    if len(readings) == 2:
        passed &= _show_levels(*readings)
    for fault, details in ledger.faults.items():
        for detail in details[:5]:
            print(f"\n{fault}:\n```\n{detail}\n```")
    print("\nPassed." if passed else "\nFAILED.", flush=True)
    return passed


def _show_levels(first: dict[str, Level], last: dict[str, Level]) -> bool:
    print("\n| Idle, in the last life | After warm-up | At the end | At most |\n|---|---|---|---|")
    passed = True
    for name in filter(last.__contains__, first):
        before, after = first[name], last[name]
        most = before.value + (before.may_grow or 0) if before.at_most is None else before.at_most
        passed &= (is_level := max(before.value, after.value) <= most)
        print(f"| {name} | {before.value:,.0f} | {after.value:,.0f} | {most:,.0f}{_mark(is_level)} |")
    return passed


def _mark(holds: bool) -> str:
    return "" if holds else ": **failed**"
