"""A server for the length of one command: on loopback, on a free port, behind a key of its own.

It reads and writes the command's files through descriptors that it inherits. Only parts are given to it by name.
"""

import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

from sortyard._errors import Unavailable

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 10


class PrivateServer(NamedTuple):
    url: str
    api_key: str
    warnings: list[str]


@dataclass
class Errand:
    """What the server is told before it starts."""

    descriptors: dict[str, int] = field(default_factory=dict)
    sees_all_files: bool = False
    expects_table: bool = False
    expected_bytes: int = 0  # of host memory, roughly

    def hand(self, file: BinaryIO, extension: str = "") -> str:
        """Returns the `path` or `out_path` that stands for the file."""
        self.descriptors[path := f"/dev/fd/{file.fileno()}{extension}"] = file.fileno()
        return path

    def name(self, path: str) -> str:
        """As `hand` does, for a folder or one of several files."""
        self.sees_all_files = True
        return str(Path(path).absolute())

    def flags(self) -> list[str]:
        files = [word for path, descriptor in self.descriptors.items() for word in ("--file", path, str(descriptor))]
        return [*files, f"--expect-bytes={self.expected_bytes}"] + ["--expect-table"] * self.expects_table


def server_is_installed() -> bool:
    found = find_spec("service")
    folders = found and found.submodule_search_locations
    return any(Path(folder, "workers", "supervisor.py").exists() for folder in folders or ())


@contextmanager
def private_server(errand: Errand, keeps_state: bool, needs_cluster: bool) -> Iterator[Callable[[], PrivateServer]]:
    """Gives a call that waits until it is ready.

    Unless it `keeps_state`, it stays out of the state folder, which a real server may be using.
    """
    if not server_is_installed() or sys.platform != "linux":
        raise Unavailable("Give --url or set SORTYARD_URL: the server is not installed here.")
    secret = secrets.token_urlsafe()
    with TemporaryDirectory(prefix="sortyard-") as folder:
        log = Path(folder, "log")
        env = os.environ | {"SORTYARD_API_KEYS": f"anonymous:{secret}", "SORTYARD_API_KEYS_FILE": ""}
        env |= {"SORTYARD_DRAIN_TIMEOUT": "0", "SORTYARD_SOCKET": ""}
        env |= {} if keeps_state else {"SORTYARD_STATE_DIR": folder}
        env |= {f"SORTYARD_TLS_{name}_FILE": "" for name in ("CERT", "KEY", "CLIENT_CA")}
        env |= {} if needs_cluster else {"SORTYARD_CLUSTER": ""}
        env |= {"SORTYARD_DATA_ROOT": "/"} if errand.sees_all_files else {}
        env["SORTYARD_LOG_FORMAT"] = "text"  # it is read below
        env["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core as it loads
        command = [sys.executable, "-P", "-m", "service.app.private", *errand.flags()]
        prctl = ctypes.CDLL(None).prctl
        with log.open("w") as output:
            server = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=list(errand.descriptors.values()),
                process_group=0,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # it ends even if we are killed
            )
        try:
            yield partial(_await_ready, server, log, secret)
            if not keeps_state and not needs_cluster:
                server.kill()  # it has nothing to save, and its idle children end by themselves
        finally:
            server.terminate()
            try:
                server.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


def _await_ready(server: subprocess.Popen[bytes], log: Path, secret: str) -> PrivateServer:
    while server.poll() is None:
        text = log.read_text(errors="replace")
        if "ready on" in text and (address := re.search(r"running on (http://\S+)", text)):
            return PrivateServer(address[1], secret, re.findall(r" WARNING \S+ (.*)", text))
        time.sleep(0.01)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise Unavailable(f"The private server did not start: {last_line.removeprefix('sortyard: ')}")
