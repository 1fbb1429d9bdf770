"""The server under test, through all its lives."""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

HOST_BYTES = 1 << 30
_START_SECONDS = 300
_ROOT = Path(__file__).parents[2]


def _free_port() -> int:
    """Below those that the kernel hands out, so that no connection takes it between two lives."""
    for _ in range(100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 10_000 + secrets.randbelow(5000))):
            return port
    raise RuntimeError("there is no free port")


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Target:
    def __init__(self, folder: Path, clients: int) -> None:
        self.port = _free_port()
        self.state = folder / "state"
        self.socket = folder / "api.sock"
        self.log = folder / "log"
        self.keys = [secrets.token_hex(12) for _ in range(4)]
        self.is_up = threading.Event()
        self.kills = 0
        self.worker_kills = 0
        self._children: list[psutil.Process] = []  # of lives that have ended
        self._process: subprocess.Popen[bytes] | None = None
        settings = {
            "device": os.environ.get("SORTYARD_DEVICE", "auto"),
            "cache_dir": os.environ.get("SORTYARD_CACHE_DIR", ""),
            "port": self.port,
            "socket": self.socket,
            "state_dir": self.state,
            "device_memory_limit": "32MiB",
            "host_memory_limit": HOST_BYTES,
            "disk_limit": "2GiB",
            "queue_size": 4 * clients,
            "api_keys": ",".join(f"tenant{number}:{key}" for number, key in enumerate(self.keys)),
        }
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("SORTYARD_")}
        self._env |= {f"SORTYARD_{name.upper()}": str(value) for name, value in settings.items()}
        paths = [str(_ROOT), str(_ROOT / "client"), os.environ.get("PYTHONPATH", "")]
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    @property
    def process(self) -> psutil.Process:
        assert self._process is not None
        if (code := self._process.poll()) is not None:
            raise RuntimeError(f"the server exited by itself, with status {code}")
        return psutil.Process(self._process.pid)

    def connect(self, tenant: int = 0) -> httpx.Client:
        url, headers = f"http://127.0.0.1:{self.port}", {"authorization": f"Bearer {self.keys[tenant]}"}
        return httpx.Client(base_url=url, headers=headers, timeout=90, trust_env=False, verify=False)

    def get(self, path: str, **options: str) -> Any:
        with self.connect() as http:
            return http.get(path, params=options).raise_for_status().json()

    def start(self) -> None:
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "sortyard", "serve"]
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        self.wait_ready()
        self.is_up.set()

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                self.get("/readyz")
                return
            time.sleep(0.05)
        raise RuntimeError("the server did not become ready")

    def kill_worker(self) -> None:
        pid = self.get("/v1/status")["worker"]["pid"]
        for child in self.process.children():
            if child.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    self.worker_kills += 1

    def kill_and_restart(self) -> None:
        assert self._process is not None
        self._children += self.process.children(recursive=True)
        self.is_up.clear()
        self.kills += 1
        self._process.kill()
        self._process.wait()
        self.start()

    def orphans(self) -> list[psutil.Process]:
        return list(filter(is_alive, self._children))

    def stop(self) -> None:
        self.is_up.clear()
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
            self._process.kill()
        for orphan in self.orphans():
            with suppress(psutil.NoSuchProcess):
                orphan.kill()
