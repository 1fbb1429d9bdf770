"""Progress bars, on standard error and only if that is a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from sortyard._bulk import MIB, Progress


@contextmanager
def progress_bars() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    # Imported late: it takes longer than a small job.
    from rich import progress as rich
    from rich.console import Console

    columns = ("{task.description}", rich.BarColumn(), rich.DownloadColumn(True), rich.TransferSpeedColumn())
    tasks: dict[str, rich.TaskID] = {}
    adding = Lock()
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:

        def report(stage: str, size: int, total: int) -> None:
            if total >= MIB:
                with adding:
                    if stage not in tasks:
                        tasks[stage] = bars.add_task(stage, total=total)
                bars.advance(tasks[stage], size)

        yield report
