from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from service.core.errors import Problem
from service.operations.key_options import KeyOptions
from service.operations.options import AS_TEXT, ValueDtype


def _parse_bits(text: str) -> tuple[int, int]:
    low, _, high = text.partition(":")
    if not (low.isdecimal() and high.isdecimal() and int(low) < int(high)):
        raise ValueError("use LO:HI with LO below HI, such as 0:20")
    return int(low), int(high)


Bits = Annotated[tuple[int, int], BeforeValidator(_parse_bits), AS_TEXT]

_NOT_IN_A_CHECK = ("limit", "slice", "columns", "within", "store", "out_path", "compression", "algorithm", "bits")


class SortOptions(KeyOptions):
    value_dtype: ValueDtype = None
    output: Literal["values", "indices", "both", "check"] = Field(
        "values", description="check only tells whether the data is sorted."
    )
    limit: int | None = Field(None, ge=0, lt=2**62, description="Only the first this many, of each row.")
    bits: Bits | None = Field(None, description="LO:HI compares only bits LO to HI-1 of unsigned keys.")
    stable: bool = Field(True, description="false lets equal keys come in any order.")
    algorithm: Literal["auto", "radix", "quick"] = Field("auto", description="quick works in place, and is unstable.")

    @property
    def rows_for_each_group(self) -> int | None:
        return self.limit

    @property
    def moves_whole_records(self) -> bool:
        needs_columns = self.group_by or self.columns or self.within or self.folding or self.output == "check"
        return self.algorithm != "quick" and not needs_columns

    @property
    def answers_verdict(self) -> bool:
        return self.output == "check"

    def check_for_table(self) -> None:
        super().check_for_table()
        if self.output == "both":
            raise Problem("invalid_option", "output=both is for arrays. Ask for values or indices.")

    def _clashes(self) -> dict[str, object]:
        unused = self.given(_NOT_IN_A_CHECK) + ["format"] * (self.format not in (None, "json"))
        return super()._clashes() | {
            f"output=check answers a few words of JSON. Leave out {', '.join(unused)}.": self.answers_verdict
            and unused,
            "within is the column to sort. Leave out by.": self.within is not None and self.by,
            "output=indices returns no columns. Leave out columns.": self.output == "indices" and self.columns,
        }

    def _beyond_the_cluster(self) -> dict[str, object]:
        return {
            f"output={self.output}": self.output != "values",
            f"key={self.key}": self.folding,
            "algorithm=quick": self.algorithm == "quick",
            "limit with group_by": self.limit is not None and self.group_by,
            "limit with parts": self.limit is not None and self.parts,
        }
