"""Every operation. Routes, plans, OpenAPI and stored jobs loop over this table."""

from typing import Any

from service.operations import read_array
from service.operations.operation import Operation
from service.operations.options import JobOptions
from service.operations.quantile.operation import QUANTILE
from service.operations.rank.operation import RANK
from service.operations.scan.operation import SCAN
from service.operations.search.operation import SEARCH
from service.operations.sort.operation import SORT
from service.operations.unique.operation import UNIQUE

OPERATIONS: list[Operation[Any]] = [SORT, SCAN, RANK, UNIQUE, QUANTILE, SEARCH]

# What the options that all operations share ask for by themselves. It has no route of that name.
_READ = Operation("read", "", JobOptions, read_array.plan_array, "service.operations.convert", "read")


def operation_named(name: str) -> Operation[Any]:
    return next(operation for operation in OPERATIONS if operation.name == name)


def operation_of(options: JobOptions) -> Operation[Any]:
    return next(operation for operation in (*OPERATIONS, _READ) if operation.options is type(options))
