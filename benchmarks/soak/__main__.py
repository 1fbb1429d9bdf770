"""python -m benchmarks.soak: exits with 1 unless the server kept every promise. SORTYARD_DEVICE picks the device."""

import argparse
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.soak import cases, levels, report
from benchmarks.soak.client import Client, Shared
from benchmarks.soak.ledger import Fault, Ledger
from benchmarks.soak.target import Target

# As shares of the run. A restart hides a leak, so the last life is the longest, and holds both readings.
_LAST_LIFE_FROM, _WARM_FROM = 0.4, 0.6
# Each kill of the service may fail a job of every client. A run too short to outweigh that says
# nothing about the share that succeeds, so it goes on for a while.
_JOBS_PER_CLIENT_AND_KILL = 15
_OVERTIME_SECONDS = 60


class Soak:
    def __init__(self, target: Target, ledger: Ledger, seconds: float, clients: int, seed: int, kills: bool) -> None:
        self._target, self._ledger, self._seconds = target, ledger, seconds
        most = target.get("/v1/sort/plan", shape="1", **cases.LARGE_OPTIONS)["max_items"]
        self._shared = Shared(target, ledger, *cases.beyond_the_device(np.random.default_rng(seed), most * 5 // 4))
        self._clients = [Client(self._shared, seed, number) for number in range(clients)]
        self._worker_seconds = min(10, max(3, seconds / 6))
        self._worker_due = self._worker_seconds / 2 if kills else inf
        self._kills = (4 if seconds >= 60 else 2) * kills  # of the service
        self.clock = 0.0  # stands still during restarts and readings

    def run(self) -> Iterator[dict[str, levels.Level]]:
        kills = self._kills
        with self._load():
            for kill in range(1, kills + 1):
                self._until(self._seconds * _LAST_LIFE_FROM * kill / kills)
                self._target.kill_and_restart()
            self._until(self._seconds * (_WARM_FROM if kills else _LAST_LIFE_FROM / 2))
        yield self._reading()
        with self._load():
            self._until(self._seconds)
            enough = _JOBS_PER_CLIENT_AND_KILL * len(self._clients) * kills
            while self._ledger.total() < enough and self.clock < self._seconds + _OVERTIME_SECONDS:
                self._until(self.clock + 0.25)
        yield self._reading()

    def _until(self, moment: float) -> None:
        while self.clock < moment:
            step = min(moment, self._worker_due)
            time.sleep(step - self.clock)
            self.clock = step
            if step == self._worker_due:
                self._target.kill_worker()
                self._worker_due += self._worker_seconds

    @contextmanager
    def _load(self) -> Iterator[None]:
        stop = threading.Event()
        threads = [threading.Thread(target=client.run, args=[stop], daemon=True) for client in self._clients]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
        for thread in threads:
            thread.join()

    def _reading(self) -> dict[str, levels.Level]:
        """The clients have deleted all that they knew of. A kill may have cut off a dataset's acknowledgement."""
        for tenant in range(len(self._target.keys)):
            with self._target.connect(tenant) as http:
                for job in http.get("/v1/jobs").raise_for_status().json():
                    self._ledger.fault(Fault.LEFT, str(job))
                for dataset in http.get("/v1/datasets").raise_for_status().json():
                    if dataset["id"] in self._shared.deleted:
                        self._ledger.fault(Fault.LEFT, str(dataset))
                    http.delete(f"/v1/datasets/{dataset['id']}").raise_for_status()
        return levels.read(self._target)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="of load, not counting restarts and readings")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-kills", action="store_true", help="keep one worker alive, so that a leak in it shows")
    arguments = parser.parse_args()
    ledger, readings, title = Ledger(), [], "The soak did not finish."
    with TemporaryDirectory(prefix="sortyard-soak-") as folder:
        target = Target(Path(folder), arguments.clients)
        try:
            target.start()
            device = target.get("/v1/status")["device"]
            soak = Soak(target, ledger, arguments.seconds, arguments.clients, arguments.seed, not arguments.no_kills)
            readings = list(soak.run())
            title = (
                f"{arguments.clients} clients for {soak.clock:.0f} s on {device['name']} ({device['kind']}), seed "
                f"{arguments.seed}. SIGKILLs: {target.worker_kills} of the worker, {target.kills} of the service."
            )
            for orphan in target.orphans():
                ledger.fault(Fault.LEFT, f"{orphan} outlived its server")
        except Exception:
            ledger.fault(Fault.HALTED, traceback.format_exc())
        finally:
            target.stop()
        log = target.log.read_text(errors="replace")
    for rest in log.split("Traceback")[1:]:
        ledger.fault(Fault.TRACEBACK, f"Traceback{rest[:3000]}")
    if report.show(title, ledger, readings):
        return 0
    print(f"The end of the server's log:\n{log[-2000:]}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
