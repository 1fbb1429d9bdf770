"""The two clients. Their methods only name a procedure and hand it to a driver."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Protocol, Self, Unpack

from numpy.typing import DTypeLike, NDArray

from sortyard import _computing as computing
from sortyard import _jobs, _sharing
from sortyard import _procedures as procedures
from sortyard._operations import (
    QUANTILE,
    RANK,
    SCAN,
    SEARCH,
    SORT,
    UNIQUE,
    OperationName,
    OrderOptions,
    QuantileOptions,
    RankOptions,
    ScanOptions,
    SearchOptions,
    SortOptions,
    UniqueOptions,
)
from sortyard._options import RowsOptions
from sortyard._steps import AsyncDriver, Driver, locate
from sortyard._types import Dataset, Job, Plan


class _Columnar(Protocol):
    """A table or a column of pyarrow, pandas or Polars, none of which need be installed."""

    def equals(self, other: Any, /) -> bool: ...


Data = NDArray[Any] | Sequence[Any] | Mapping[str, Any] | _Columnar | PathLike[str]


class Client:
    """A connection to one server. Safe to share between threads.

    Options are the query options of the HTTP API. Data comes back as the kind that was sent: an
    array, a list, a dict of either, or a table or column of pyarrow, pandas or Polars. A `Path` is a
    local file to send, and `out` a file or an array to write the answer to.
    `output="both"` gives `(values, indices)`, `store=True` a `Dataset`, and `out_path` the server's
    summary. `timeout` is the longest silence, in seconds, to put up with; by default the server's
    own job time-out applies.
    """

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float | None = None) -> None:
        self._driver = Driver(locate(url, api_key, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._driver.close()

    def sort(self, data: Data | Dataset | None = None, **options: Unpack[SortOptions]) -> Any:
        return self._driver.run(computing.compute(SORT, data, options))

    def argsort(self, data: Data | Dataset | None = None, **options: Unpack[OrderOptions]) -> Any:
        """The int64 positions that would sort the data. A table's come as a table with the column `index`."""
        return self._driver.run(computing.compute(SORT, data, {**options, "output": "indices"}))

    def topk(self, data: Data | Dataset | None, k: int, **options: Unpack[OrderOptions]) -> Any:
        """`(values, indices)` of the `k` largest, largest first. NaN is the largest of all, except in pandas."""
        return self._driver.run(computing.topk(data, k, options))

    def scan(self, data: Data | Dataset | None = None, **options: Unpack[ScanOptions]) -> Any:
        """The running sum, or the `op` given."""
        return self._driver.run(computing.compute(SCAN, data, options))

    def rank(self, data: Data | Dataset | None = None, **options: Unpack[RankOptions]) -> Any:
        """The rank of each item from 1, in the order of the data."""
        return self._driver.run(computing.compute(RANK, data, options))

    def unique(self, data: Data | Dataset | None = None, **options: Unpack[UniqueOptions]) -> Any:
        """The distinct items, sorted. With `counts` or `top`, also how often each occurs."""
        return self._driver.run(computing.compute(UNIQUE, data, options))

    def quantile(self, data: Data | Dataset | None = None, **options: Unpack[QuantileOptions]) -> Any:
        """The quantiles `q`, as the first axis."""
        return self._driver.run(computing.compute(QUANTILE, data, options))

    def search(self, data: Data | Dataset | None = None, **options: Unpack[SearchOptions]) -> Any:
        """Where each item would go in the dataset `sorted`."""
        return self._driver.run(computing.compute(SEARCH, data, options))

    def plan(
        self, job: OperationName, data: NDArray[Any] | PathLike[str] | Dataset | None = None, **options: Any
    ) -> Plan:
        """What a job on `data`, or on `dtype` and `shape`, or on `path` would need. Uploads nothing."""
        return self._driver.run(procedures.plan(job, data, options))

    def submit(
        self,
        job: OperationName,
        data: Data | Dataset | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Job:
        """Returns once the job is on the server's disk. The same key and request give the same job again."""
        return self._driver.run(_jobs.submit(job, data, options, idempotency_key))

    def job(self, job: Job | str, *, wait: float = 0) -> Job:
        """The job as it is now, or as soon as it has finished within `wait` seconds."""
        return self._driver.run(_jobs.describe(job, wait, self._driver.server.timeout))

    def result(self, job: Job | str, *, out: str | PathLike[str] | None = None) -> Any:
        """Waits, through a restart of the server too, and returns or raises what `sort` or `scan` would have."""
        return self._driver.run(_jobs.result(job, self._driver.server.timeout, out))

    def cancel(self, job: Job | str) -> None:
        """Stops a job. One that has finished is deleted, with its result."""
        self._driver.run(_jobs.cancel(job))

    def jobs(self) -> list[Job]:
        return self._driver.run(_jobs.listed())

    def upload(self, data: Data, *, durable: bool = True, ttl: float | None = None) -> Dataset:
        return self._driver.run(procedures.upload(data, {"durable": durable, "ttl": ttl}))

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = float) -> NDArray[Any]:
        """As `numpy.empty`. Through a Unix socket, it is sent, or filled as `out`, with no copy."""
        return self._driver.run(_sharing.empty(shape, dtype))

    def rows(self, dataset: Dataset | str, **options: Unpack[RowsOptions]) -> Any:
        """A `slice` of a dataset, or some of its `columns`, with nothing computed."""
        return self._driver.run(procedures.rows(dataset, options))

    def download(self, dataset: Dataset | str, *, out: str | PathLike[str] | None = None) -> Any:
        return self._driver.run(procedures.download(dataset, out))

    def delete(self, dataset: Dataset | str) -> None:
        self._driver.run(procedures.delete(dataset))

    def datasets(self) -> list[Dataset]:
        return self._driver.run(procedures.datasets())

    def status(self) -> dict[str, Any]:
        return self._driver.run(procedures.status())


class AsyncClient:
    """`Client` for asyncio. Cancelling a call stops its transfer and deletes what it had stored."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float | None = None) -> None:
        self._driver = AsyncDriver(locate(url, api_key, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._driver.close()

    async def sort(self, data: Data | Dataset | None = None, **options: Unpack[SortOptions]) -> Any:
        return await self._driver.run(computing.compute(SORT, data, options))

    async def argsort(self, data: Data | Dataset | None = None, **options: Unpack[OrderOptions]) -> Any:
        return await self._driver.run(computing.compute(SORT, data, {**options, "output": "indices"}))

    async def topk(self, data: Data | Dataset | None, k: int, **options: Unpack[OrderOptions]) -> Any:
        return await self._driver.run(computing.topk(data, k, options))

    async def scan(self, data: Data | Dataset | None = None, **options: Unpack[ScanOptions]) -> Any:
        return await self._driver.run(computing.compute(SCAN, data, options))

    async def rank(self, data: Data | Dataset | None = None, **options: Unpack[RankOptions]) -> Any:
        return await self._driver.run(computing.compute(RANK, data, options))

    async def unique(self, data: Data | Dataset | None = None, **options: Unpack[UniqueOptions]) -> Any:
        return await self._driver.run(computing.compute(UNIQUE, data, options))

    async def quantile(self, data: Data | Dataset | None = None, **options: Unpack[QuantileOptions]) -> Any:
        return await self._driver.run(computing.compute(QUANTILE, data, options))

    async def search(self, data: Data | Dataset | None = None, **options: Unpack[SearchOptions]) -> Any:
        return await self._driver.run(computing.compute(SEARCH, data, options))

    async def plan(
        self, job: OperationName, data: NDArray[Any] | PathLike[str] | Dataset | None = None, **options: Any
    ) -> Plan:
        return await self._driver.run(procedures.plan(job, data, options))

    async def submit(
        self,
        job: OperationName,
        data: Data | Dataset | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Job:
        return await self._driver.run(_jobs.submit(job, data, options, idempotency_key))

    async def job(self, job: Job | str, *, wait: float = 0) -> Job:
        return await self._driver.run(_jobs.describe(job, wait, self._driver.server.timeout))

    async def result(self, job: Job | str, *, out: str | PathLike[str] | None = None) -> Any:
        return await self._driver.run(_jobs.result(job, self._driver.server.timeout, out))

    async def cancel(self, job: Job | str) -> None:
        await self._driver.run(_jobs.cancel(job))

    async def jobs(self) -> list[Job]:
        return await self._driver.run(_jobs.listed())

    async def upload(self, data: Data, *, durable: bool = True, ttl: float | None = None) -> Dataset:
        return await self._driver.run(procedures.upload(data, {"durable": durable, "ttl": ttl}))

    async def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = float) -> NDArray[Any]:
        return await self._driver.run(_sharing.empty(shape, dtype))

    async def rows(self, dataset: Dataset | str, **options: Unpack[RowsOptions]) -> Any:
        return await self._driver.run(procedures.rows(dataset, options))

    async def download(self, dataset: Dataset | str, *, out: str | PathLike[str] | None = None) -> Any:
        return await self._driver.run(procedures.download(dataset, out))

    async def delete(self, dataset: Dataset | str) -> None:
        await self._driver.run(procedures.delete(dataset))

    async def datasets(self) -> list[Dataset]:
        return await self._driver.run(procedures.datasets())

    async def status(self) -> dict[str, Any]:
        return await self._driver.run(procedures.status())
