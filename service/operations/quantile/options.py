from typing import Annotated

from pydantic import Field

from gpu.tasks import QuantileMethod
from service.operations.options import JobOptions, Names

Share = Annotated[float, Field(ge=0, le=1)]


class QuantileOptions(JobOptions):
    for_tables = ("column",)
    not_taken = ("columns", "within", "cluster")

    q: tuple[Share, ...] = Field((), description="From 0 to 1, such as 0.5 for the median. May be repeated.")
    column: Names = Field((), description="A table's column to take quantiles of. May be repeated.")
    method: QuantileMethod = Field("linear", description="What to give between two items, as in NumPy.")

    @property
    def computed_names(self) -> tuple[str, ...]:
        return *super().computed_names, *self.column

    @property
    def rows_for_each_group(self) -> int | None:
        return len(self.q)

    def _clashes(self) -> dict[str, object]:
        return {
            "Give q, from 0 to 1, such as q=0.5 for the median.": not self.q,
            "A quantile returns none of the table's own columns. Name them in column, not columns.": self.columns,
        }
