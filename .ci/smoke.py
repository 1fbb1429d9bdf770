"""Usage: smoke.py COMMAND...  Starts a server, asks for a sort and for too large a sort, and stops it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

MEMORY_LIMIT = 4 << 20
SETTINGS = {"SORTYARD_HOST": "127.0.0.1", "SORTYARD_DEVICE_MEMORY_LIMIT": str(MEMORY_LIMIT)}


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, found {found!r}")


def ask(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving(command: Sequence[str], env: Mapping[str, str], port: int) -> Iterator[subprocess.Popen[bytes]]:
    started = time.monotonic()
    server = subprocess.Popen(command, env=env, process_group=0)
    try:
        while server.poll() is None and time.monotonic() - started < 180:
            with suppress(ConnectionError):
                if ask(port, "/readyz")[0] == 200:
                    break
            time.sleep(0.05)
        else:
            sys.exit("the server never became ready")
        print(f"ready in {time.monotonic() - started:.1f} s", flush=True)
        yield server
    finally:
        # The command may be a launcher, whose child would outlive it.
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def check_answers(port: int) -> None:
    expect("too large a sort", ask(port, "/v1/sort?dtype=int32", bytes(2 * MEMORY_LIMIT))[0], 507)
    status, body = ask(port, "/v1/sort", b"[3,1,2]")
    expect("a sort", (status, json.loads(body)), (200, [1, 2, 3]))


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with serving(sys.argv[1:], os.environ | SETTINGS | {"SORTYARD_PORT": str(port)}, port) as server:
        check_answers(port)
        server.terminate()
        expect("exit status after SIGTERM", server.wait(30), 0)


if __name__ == "__main__":
    main()
