"""What is told of a job that has ended: its stages' times to the caller, and its failure to the log.

No line has a request's headers, path, query or data: any of them may hold a secret.
"""

import logging
import time

from service.core.errors import Problem
from service.core.metrics import Metrics

log = logging.getLogger("sortyard")


class Stages:
    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = {}

    def lap(self, stage: str, within: dict[str, float] | None = None) -> None:
        """The worker's stages `within` it are listed by themselves."""
        now = time.perf_counter()
        self._seconds[stage] = max(0.0, now - self._since - sum(within.values())) if within else now - self._since
        if within:
            self._seconds |= within
        self._since = now

    def report(self, metrics: Metrics, device: str, algorithm: str) -> dict[str, str]:
        """Counts them, and returns the reply's headers."""
        metrics.stages.observe(self._seconds)
        timings = [f"{stage};dur={spent * 1000:.3f}" for stage, spent in self._seconds.items()]
        return {"sortyard-device": device, "sortyard-algorithm": algorithm, "server-timing": ", ".join(timings)}


def report_problem(metrics: Metrics, subject: str, problem: Problem, fields: dict[str, object]) -> None:
    metrics.count_problem(problem)
    message = f"{subject} failed with {problem.status} {problem.code}"
    fields |= {"status": problem.status, "code": problem.code}
    if problem.status < 500:  # the caller's mistake, whose detail may quote their data
        log.info("%s", message, extra={"fields": fields})
        return
    level = logging.ERROR if problem.status == 500 else logging.WARNING
    fault = problem.__cause__ if problem.code == "internal" else None
    log.log(level, "%s: %s", message, problem.detail, exc_info=fault, extra={"fields": fields | problem.fields})
