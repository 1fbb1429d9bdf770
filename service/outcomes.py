"""Records how each request and each asynchronous job ended."""

from service.errors import Problem
from service.metrics import Metrics
from service.storage.catalogue import JobRecord


def record_request(
    metrics: Metrics, route: str, method: str, seconds: float, problem: Problem | None, is_answered: bool
) -> None:
    metrics.count_request(route, method, problem.code if problem else "ok" if is_answered else "disconnected", seconds)
    if problem:
        metrics.count_problem(problem)


def record_job(metrics: Metrics, record: JobRecord, outcome: object) -> None:
    metrics.count_job(record.state)
    if isinstance(outcome, Problem):
        metrics.count_problem(outcome)
