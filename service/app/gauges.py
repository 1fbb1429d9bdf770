"""The metrics that are read from the engine at each scrape, on a thread."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from service.engine.engine import Engine

_LEVELS = {"used": "Bytes in use.", "peak": "The most bytes in use at once.", "limit": "The budget."}


class Gauges:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        queue, supervisor = self._engine.queue, self._engine.supervisor
        restarts = CounterMetricFamily("sortyard_worker_restarts", "Replacements of the worker.", labels=["cause"])
        for cause, count in supervisor.restarts_by_cause.items():
            restarts.add_metric([cause], count)
        yield restarts
        yield GaugeMetricFamily("sortyard_queue_depth", "Jobs that are uploading, waiting or running.", queue.depth)
        yield GaugeMetricFamily("sortyard_queue_capacity", "Places in the queue.", queue.capacity)
        yield GaugeMetricFamily("sortyard_worker_up", "1 while the worker is ready.", int(supervisor.state == "ready"))
        yield GaugeMetricFamily("sortyard_cached_bytes", "Datasets that stay on the card.", supervisor.cached_bytes)
        waiting = self._engine.arena.admission.waiting
        yield GaugeMetricFamily("sortyard_memory_waiting_requests", "Requests that wait for host memory.", waiting)
        if not self._engine.started.is_set():  # the budgets depend on the device
            return
        usage = self._engine.usage()
        for level, meaning in _LEVELS.items():
            family = GaugeMetricFamily(f"sortyard_memory_{level}_bytes", meaning, labels=["resource"])
            for resource, sizes in usage.items():
                family.add_metric([resource], getattr(sizes, f"{level}_bytes"))
            yield family
