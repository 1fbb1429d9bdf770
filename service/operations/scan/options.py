from typing import Literal

from pydantic import Field

from gpu.bfloat16 import BFLOAT16
from gpu.tasks import ScanOp
from service.core.errors import Problem
from service.operations.key_options import KeyOptions
from service.operations.options import Dtype, Names


class ScanOptions(KeyOptions):
    for_tables = ("column", "by")

    column: Names = Field((), description="A table's column to scan. May be repeated.")
    op: Literal["sum", "prod", "min", "max", "count", "fill"] = "sum"
    output: Literal["values", "totals"] = Field("values", description="totals is each row's or group's final value.")
    exclusive: bool = Field(False, description="Leave each item out of its own result.")
    reverse: bool = Field(False, description="Run from the end.")
    initial: str | None = Field(None, description="The starting value.")
    out_dtype: Dtype | None = Field(None, description="The result's type.")
    overflow: Literal["error", "wrap"] = Field("error", description="For integer results; floats go to infinity.")

    @property
    def computed_names(self) -> tuple[str, ...]:
        return *super().computed_names, *self.column

    @property
    def arithmetic(self) -> ScanOp:
        """Counts are sums of marks, and a fill takes the item at the latest position so far."""
        if self.op == "fill":
            return "min" if self.reverse else "max"
        return "sum" if self.op == "count" else self.op

    def check_for_table(self) -> None:
        super().check_for_table()
        if self.out_dtype == BFLOAT16:
            raise Problem("invalid_option", "A table's column cannot be bfloat16. Use out_dtype=float32.")

    def _clashes(self) -> dict[str, object]:
        return super()._clashes() | {
            "within is the column to scan. Leave out column.": self.within is not None and self.column,
            "A list is scanned in its own order. Leave out by.": self.within is not None and self.by,
            "op=fill gives the column's own values. Leave out initial and out_dtype.": self.op == "fill"
            and self.given(("initial", "out_dtype")),
            "output=totals gives the groups' keys and their totals. Leave out columns, within and exclusive.": (
                self.output == "totals" and self.given(("columns", "within", "exclusive"))
            ),
            "order, nulls and key need by.": not self.by and self.given(("order", "nulls", "key")),
        }

    def _beyond_the_cluster(self) -> dict[str, object]:
        narrows = self.op in ("min", "max") and self.overflow == "wrap" and self.out_dtype
        return {
            "group_by in a scan": self.group_by,
            f"op={self.op}": self.op in ("count", "fill"),
            "output=totals": self.output == "totals",
            "bfloat16": self.out_dtype == BFLOAT16,
            "by in a scan": self.by,
            "parts in a scan": self.parts,
            f"overflow=wrap with op={self.op} and out_dtype": narrows,
        }
