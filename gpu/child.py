"""What every child of the API process does first."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

from gpu.logs import FORMAT_VARIABLE, log_to


def become_child() -> None:
    log_to(logging.StreamHandler(), os.environ.get(FORMAT_VARIABLE))
    # An init system may signal the whole group; the parent drains first and then ends us.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the kernel must kill for memory, let it take a process that can be replaced.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
