"""One caller: it sends, waits, cancels and leaves at random, and checks all that comes back."""

import secrets
import socket
import threading
import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlencode

import httpx
import numpy as np

from benchmarks.soak import cases
from benchmarks.soak.cases import Case
from benchmarks.soak.ledger import Fault, Ledger
from benchmarks.soak.sharer import Sharer
from benchmarks.soak.target import Target

_PATIENCE_SECONDS = 120
_REFUSALS = {(429, "quota_exceeded"), (503, "queue_full"), (503, "not_ready")}


@dataclass
class Shared:
    target: Target
    ledger: Ledger
    spilled: Case
    too_large: list[Case]
    deleted: set[str] = field(default_factory=set)


def _problem(response: httpx.Response) -> dict[str, Any]:
    is_problem = response.headers.get("content-type") == "application/problem+json"
    return dict(response.json()) if is_problem else {}


class Client:
    def __init__(self, shared: Shared, seed: int, number: int) -> None:
        self._shared = shared
        self._target, self._ledger = shared.target, shared.ledger
        self._random = np.random.default_rng([seed, number])
        self._tenant = number % len(shared.target.keys)
        self._sharer = Sharer(shared.target, shared.ledger, self._tenant, self._random)
        # The first of each is kept to the end of the spell, so that it goes through every kill.
        self._datasets: list[tuple[str, Case]] = []
        self._results: list[tuple[str, Case]] = []

    def run(self, stop: threading.Event) -> None:
        """Until `stop`. It then checks and deletes what it has stored."""
        try:
            with self._target.connect(self._tenant) as self._http, closing(self._sharer):
                while not stop.is_set():
                    self._act()
                while self._datasets:
                    self._retire_dataset(*self._datasets.pop())
                while self._results:
                    self._retire_result(*self._results.pop())
        except Exception:
            self._ledger.fault(Fault.HALTED, traceback.format_exc())

    def _act(self) -> None:
        size, way = self._random.random(2)
        if size < 0.1:
            case = self._shared.too_large[self._random.integers(len(self._shared.too_large))]
        else:
            case = self._shared.spilled if size < 0.11 else cases.fitting(self._random)
        if way < 0.05:
            return self._leave(case)
        if way < 0.15 and size >= 0.11 and (id := self._store(case)):
            case = case.on_dataset(id)
        elif 0.15 <= way < 0.25 and self._datasets:  # the card may have it still
            id, stored = self._datasets[-1]
            case = stored.on_dataset(id) if stored.expected else cases.fitting(self._random)
        elif 0.25 <= way < 0.28:
            case = self._search()
        elif 0.28 <= way < 0.34:
            return self._sharer.act(self._wait_for_service())
        if (manner := self._random.random()) < 0.3:
            self._submit(case, cancels=manner < 0.05)
        elif response := self._send("POST", f"/v1/{case.route}", case):
            if not self._is_refusal(response):
                self._judge(case, response)
        elif case.expected is not None:
            self._ledger.ended("connection lost")

    def _search(self) -> Case:
        items, case = cases.search(self._random)
        id = self._store(items)
        return replace(case, options={"sorted": id}) if id else cases.fitting(self._random)

    def _send(
        self, method: str, path: str, case: Case | None = None, headers: dict[str, str] | None = None
    ) -> httpx.Response | None:
        """None if the connection was lost."""
        kills = self._wait_for_service()
        try:
            if case is None:
                return self._http.request(method, path)
            headers = case.headers | (headers or {})
            return self._http.request(method, path, params=case.options, content=case.body, headers=headers)
        except httpx.TransportError as error:
            if kills == self._target.kills:
                self._ledger.fault(Fault.DROPPED, f"{method} {path} ({case}): {error!r}")
            return None

    def _wait_for_service(self) -> int:
        """Returns how often it has been killed."""
        while True:
            kills = self._target.kills
            if self._target.is_up.is_set():
                return kills
            if not self._target.is_up.wait(_PATIENCE_SECONDS):
                raise TimeoutError("the service did not come back")

    def _insist(
        self, method: str, path: str, case: Case | None = None, headers: dict[str, str] | None = None
    ) -> httpx.Response:
        """For what is safe to repeat."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            response = self._send(method, path, case, headers)
            # A job's result may be any error, and will not change.
            if response and (path.endswith("/result") or not self._is_refusal(response)):
                return response
        raise TimeoutError(f"{method} {path} was never answered")

    def _is_refusal(self, response: httpx.Response) -> bool:
        code = _problem(response).get("code")
        if (response.status_code, code) not in _REFUSALS or "retry-after" not in response.headers:
            return False
        self._ledger.count(f"Refused before admission: {code}")
        time.sleep(0.1)
        return True

    def _expect(self, response: httpx.Response, *statuses: int) -> bool:
        if response.status_code not in statuses:
            request, kind = response.request, Fault.LOST if response.status_code == 404 else Fault.CONTRACT
            self._ledger.fault(kind, f"{request.method} {request.url}: {response.status_code} {response.text[:400]}")
        return response.status_code in statuses

    def _judge(self, case: Case, response: httpx.Response) -> None:
        problem, status = _problem(response), response.status_code
        if status == 200 and not case.is_answered_by(response.content):
            self._ledger.fault(Fault.WRONG, f"{case}: {response.content[:100]!r}")
            if case.expected is not None:
                self._ledger.ended("wrong")
        elif status == 200:
            self._ledger.ended("succeeded")
            self._ledger.count(f"Right answers of {case.route}")
            stages = response.headers.get("server-timing", "") if "dataset" in case.options else ""
            if "copy_out" in stages and "copy_in" not in stages:
                self._ledger.count("Right answers from datasets that were on the card")
            if response.headers.get("sortyard-algorithm") == "pieces":
                self._ledger.count("Right answers computed in pieces")
        elif case.expected is None:
            if (status, problem.get("code"), problem.get("retryable")) == (507, "out_of_memory", False):
                self._ledger.count("Too large, and answered 507")
            elif problem.get("retryable"):
                self._ledger.count("Too large, and answered a retryable 507")
            else:
                self._expect(response)
        else:
            self._ledger.ended(f"{status} {problem.get('code')}")
            if (status, problem.get("code")) != (500, "worker_crashed") and not problem.get("retryable"):
                self._expect(response)

    def _submit(self, case: Case, cancels: bool) -> None:
        headers = {"prefer": "respond-async", "idempotency-key": secrets.token_hex(12)}
        response = self._insist("POST", f"/v1/{case.route}", case, headers)
        if response.status_code != 202:
            return self._judge(case, response)
        self._ledger.count("Asynchronous jobs acknowledged")
        path = response.headers["location"]
        if self._random.random() < 0.1:
            again = self._insist("POST", f"/v1/{case.route}", case, headers)
            if self._expect(again, 202) and again.headers["location"] != path:
                self._ledger.fault(Fault.LOST, f"the Idempotency-Key of {path} made a second job")
        if cancels:
            time.sleep(self._random.uniform(0, 0.02))
            self._expect(self._insist("DELETE", path), 204, 404)
        state = self._last_state(path)
        if cancels and state in ("cancelled", "gone"):
            self._ledger.count("Cancelled" if state == "cancelled" else "Deleted unread, being too late to cancel")
        elif state in ("succeeded", "failed"):
            self._judge(case, self._insist("GET", f"{path}/result"))
        else:
            self._ledger.fault(Fault.LOST, f"{path} ({case}) is {state}")
            self._ledger.ended("lost")
        if state == "succeeded" and not self._results:
            self._results.append((path, case))
        else:
            self._expect(self._insist("DELETE", path), 204, 404)

    def _last_state(self, path: str) -> str:
        state, deadline = "queued", time.monotonic() + _PATIENCE_SECONDS
        while state in ("queued", "running") and time.monotonic() < deadline:
            response = self._insist("GET", f"{path}?wait=10")
            state = response.json()["state"] if response.status_code != 404 and self._expect(response, 200) else "gone"
        return state

    def _retire_result(self, path: str, case: Case) -> None:
        if self._expect(response := self._insist("GET", f"{path}/result"), 200):
            if not case.is_answered_by(response.content):
                self._ledger.fault(Fault.WRONG, f"the kept result of {path} ({case})")
            self._expect(self._insist("DELETE", path), 204, 404)

    def _store(self, case: Case) -> str | None:
        if len(self._datasets) > 2:
            self._retire_dataset(*self._datasets.pop(1))
        layout = {"dtype": case.options["dtype"]} if case.format == "raw" else {}
        response = self._send("POST", "/v1/datasets", Case("datasets", layout, case.format, case.body, None))
        if not response or self._is_refusal(response) or _problem(response).get("retryable"):
            return None
        if not self._expect(response, 201):
            return None
        self._ledger.count("Durable datasets acknowledged")
        self._datasets.append((id := str(response.json()["id"]), case))
        return id

    def _retire_dataset(self, id: str, case: Case) -> None:
        response = self._insist("GET", f"/v1/datasets/{id}/data")
        if self._expect(response, 200) and response.content != case.body:
            self._ledger.fault(Fault.WRONG, f"the bytes of {id}")
        self._expect(self._insist("DELETE", f"/v1/datasets/{id}"), 204, 404)
        self._shared.deleted.add(id)

    def _leave(self, case: Case) -> None:
        """Hangs up during the upload, during the job, or during the answer."""
        self._wait_for_service()
        moment, key = self._random.integers(3), self._target.keys[self._tenant]
        headers = case.headers | {"host": "localhost", "authorization": f"Bearer {key}"}
        lines = [f"{name}: {value}\r\n" for name, value in (headers | {"content-length": len(case.body)}).items()]
        head = f"POST /v1/{case.route}?{urlencode(case.options)} HTTP/1.1\r\n{''.join(lines)}\r\n"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target.port), timeout=30) as connection:
            connection.sendall(head.encode() + case.body[: None if moment else len(case.body) // 2])
            if moment == 2:
                connection.recv(1)
            else:
                time.sleep(self._random.uniform(0, 0.05))
            self._ledger.count("Disconnects")
