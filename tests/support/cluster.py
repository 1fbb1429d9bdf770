"""Folders of parts, and a real scheduler and workers on loopback."""

import io
import json
import re
import secrets
import socket
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.server import KERNEL_CACHE, environment, npy, wait_for


def encoded(rows, format):
    if format == "npy":
        return npy(rows)
    sink = io.BytesIO()
    if format == "parquet":
        pq.write_table(rows, sink)
    else:
        with (pa.ipc.new_file if format == "arrow" else pa.ipc.new_stream)(sink, rows.schema) as writer:
            writer.write_table(rows)
    return sink.getvalue()


def decoded(data, format):
    if format == "npy":
        return np.load(io.BytesIO(data))
    if format == "parquet":
        return pq.read_table(pa.BufferReader(data))
    return (pa.ipc.open_file if format == "arrow" else pa.ipc.open_stream)(data).read_all()


def together(parts):
    if isinstance(parts[0], np.ndarray):
        return np.frombuffer(b"".join(part.tobytes() for part in parts), parts[0].dtype)
    return pa.concat_tables(parts)


def split(rows, *shares):
    """At these shares of its length. Two that are equal make an empty part."""
    edges = [0, *(int(share * len(rows)) for share in shares), len(rows)]
    return [rows[start:stop] for start, stop in pairwise(edges)]


def write_parts(root, parts, format):
    """Returns the folder's name. The numbers have no leading zeros, as Dask writes them."""
    folder = root / f"in-{secrets.token_hex(4)}"
    folder.mkdir()
    for number, part in enumerate(parts):
        (folder / f"part.{number}.{format}").write_bytes(encoded(part, format))
    return folder.name


def read_parts(folder):
    """In the order of their names, once the manifest has been checked against them."""
    manifest = json.loads((folder / "_manifest.json").read_text())
    paths = sorted(path for path in folder.iterdir() if path.name != "_manifest.json")
    parts = [decoded(path.read_bytes(), manifest["format"]) for path in paths]
    found = [
        {"name": path.name, "rows": len(part), "bytes": path.stat().st_size}
        for path, part in zip(paths, parts, strict=True)
    ]
    assert (manifest["parts"], manifest["rows"]) == (found, sum(map(len, parts)))
    return parts


def assert_same(found, expected):
    """Floats by their bits, so that NaN equals itself and -0.0 is not 0.0."""
    if isinstance(expected, np.ndarray):
        assert found.dtype == expected.dtype and found.tobytes() == expected.tobytes()
        return
    assert found.schema == expected.schema
    for name, one, other in zip(expected.schema.names, found.columns, expected.columns, strict=True):
        if pa.types.is_floating(one.type):
            bits = pa.type_for_alias(f"uint{one.type.bit_width}")
            one, other = (column.combine_chunks().view(bits) for column in (one, other))
        assert one.equals(other) or one.to_pylist() == other.to_pylist(), name


class Jobs:
    """Runs jobs on a server's cluster, and on the server alone."""

    def __init__(self, server, root):
        self.server, self.root = server, root

    def post(self, route, path, headers=None, **options):
        """Returns the response, and the folder that it should have made."""
        options = {"cluster": "true", "path": path, "out_path": f"out-{secrets.token_hex(4)}"} | options
        return self.server.post(route, None, headers, **options), self.root / options["out_path"]

    def run(self, route, parts, kind, /, **options):
        response, folder = self.post(route, write_parts(self.root, parts, kind), **options)
        assert response.status_code == 200, response.text
        assert response.headers["sortyard-device"] == self.server.kind
        return read_parts(folder)

    def alone(self, route, rows, kind, **options):
        options.pop("parts", None)
        response = self.server.post(route, encoded(rows, kind), **options)
        assert response.status_code == 200, response.text
        return decoded(response.content, options.get("format", kind))

    def check(self, route, parts, kind, /, **options):
        """Returns the cluster's parts."""
        found = self.run(route, parts, kind, **options)
        assert_same(together(found), self.alone(route, together(parts), kind, **options))
        return found

    def submit(self, route, path, **options):
        response, folder = self.post(route, path, {"prefer": "respond-async"}, **options)
        assert response.status_code == 202, response.text
        return response.headers["location"], folder

    def describe(self, job, wait=0):
        return self.server.http.get(job, params={"wait": wait}).json()

    def hidden(self):
        return [path.name for path in self.root.iterdir() if path.name.startswith(".")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    """`dask scheduler` and `sortyard worker`, as an operator would start them."""

    def __init__(self, folder, root, protocol="tcp", env=None):
        self._folder, self._root, self._env = folder, root, env or {}
        self._protocol, self._port = protocol, free_port()
        self.address = f"{protocol}://127.0.0.1:{self._port}"
        self.processes = {}

    def start_scheduler(self):
        flags = ["--host", "127.0.0.1", "--port", str(self._port), "--protocol", self._protocol]
        flags += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self._start("scheduler", ["distributed.cli.dask_scheduler", *flags], {})

    def start_worker(self, name, **settings):
        own = {"device": "cpu", "data_root": self._root, "cache_dir": KERNEL_CACHE, "state_dir": self._folder / name}
        self._start(name, ["sortyard", "worker", self.address, "--name", name], own | settings)

    def wait_joined(self, *names):
        for name in names:
            wait_for(lambda name=name: self._alive(name) and re.search("has joined", self.log(name)), 120)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _alive(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        return True

    def _start(self, name, command, settings):
        with (self._folder / f"{name}.log").open("w") as log:
            env = environment(**settings) | self._env
            self.processes[name] = subprocess.Popen([sys.executable, "-m", *command], env=env, stdout=log, stderr=log)
