"""Usage: run_image.py ROOT INSPECT_JSON CUDA, as root, in mount and network namespaces of its own.

Runs an unpacked image as an engine would with --read-only, which `buildah run` lacks.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from smoke import SETTINGS, check_answers, expect, serving

_COMPILE_A_KERNEL = """
from gpu.cuda.compiler import Nvrtc
from gpu.cuda.tuning import Tuning
from gpu.cuda.units import units

compiler, unit = Nvrtc(90), units(Tuning(90, 132, 1024, 232448))[-1]
print(compiler.identity, "compiled", unit.source, "to", len(compiler.compile(unit)), "bytes")
"""


class Container:
    def __init__(self, root: str, inspected: Path) -> None:
        self.root = root
        self.config = json.loads(inspected.read_text())["Docker"]["config"]
        self.env: dict[str, str] = dict(entry.split("=", 1) for entry in self.config["Env"])
        self._chroot = ["chroot", f"--userspec={self.config['User']}", root]

    def run(self, command: list[str], settings: dict[str, str]) -> int:
        return subprocess.run([*self._chroot, *command], env=self.env | settings, timeout=120).returncode

    def check_server(self, port_setting: str, port: int) -> None:
        # A health check that went through this proxy would fail.
        settings = SETTINGS | {"SORTYARD_PORT": port_setting, "http_proxy": "http://127.0.0.1:9"}
        kind, *healthcheck = self.config["Healthcheck"]["Test"]
        expect("form of HEALTHCHECK", kind, "CMD")
        as_init = ["unshare", "--pid", "--fork", f"--mount-proc={self.root}/proc"]
        command = [*as_init, *self._chroot, *self.config["Entrypoint"], *self.config["Cmd"]]
        with serving(command, self.env | settings, port) as launcher:
            init = int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text())
            expect("runs as root", os.stat(f"/proc/{init}").st_uid == 0, False)
            check_answers(port)
            expect("HEALTHCHECK of a live server", self.run(healthcheck, settings), 0)
            os.kill(init, signal.SIGTERM)
            expect("exit status after SIGTERM", launcher.wait(30), 0)
        expect("HEALTHCHECK of a stopped server", self.run(healthcheck, settings), 1)


def mount(*arguments: str) -> None:
    subprocess.run(["mount", *arguments], check=True)


def mount_read_only(root: str) -> None:
    mount("--bind", "-o", "ro", root, root)
    mount("-t", "tmpfs", "-o", "mode=755", "dev", f"{root}/dev")
    for device in ("null", "zero", "random", "urandom"):
        Path(root, "dev", device).touch()
        mount("--bind", f"/dev/{device}", f"{root}/dev/{device}")
    mount("--mkdir", "-t", "tmpfs", "-o", "size=64m", "shm", f"{root}/dev/shm")


def main() -> None:
    root, inspected, cuda = sys.argv[1:]
    container = Container(root, Path(inspected))
    folders = [container.env["SORTYARD_CACHE_DIR"], container.env["SORTYARD_STATE_DIR"]]
    expect("volumes", sorted(container.config["Volumes"]), sorted(folders))
    expect("SORTYARD_HOST", container.env["SORTYARD_HOST"], "0.0.0.0")
    expect("NVIDIA_VISIBLE_DEVICES", container.env.get("NVIDIA_VISIBLE_DEVICES"), None)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    mount_read_only(root)

    print("With nothing writable, and the SORTYARD_PORT that Kubernetes sets", flush=True)
    for folder in [*folders, "/tmp"]:
        expect(f"test -w {folder}", container.run(["test", "-w", folder], {}), 1)
    container.check_server("tcp://127.0.0.1:9", 8000)
    if cuda != "cpu":
        expect("compiling a kernel", container.run(["python", "-c", _COMPILE_A_KERNEL], {}), 0)

    print("With volumes, on another port", flush=True)
    for folder in folders:
        # Like a new volume, it takes its owner from the image.
        owner = os.stat(root + folder)
        mount("-t", "tmpfs", "-o", f"uid={owner.st_uid},gid={owner.st_gid},mode=755", "volume", root + folder)
        expect(f"test -w {folder}", container.run(["test", "-w", folder], {}), 0)
    container.check_server("8123", 8123)


if __name__ == "__main__":
    main()
