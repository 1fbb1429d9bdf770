"""The options that say how keys compare. Order and equality are the same for every operation that has them."""

from typing import ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field

from gpu.tasks import SortKey
from service.core.errors import Problem
from service.formats.schema import FOLDED_BITS, Column, Folding, Schema, type_name
from service.operations.options import JobOptions, Names


class KeyOptions(JobOptions):
    for_tables: ClassVar[tuple[str, ...]] = ("by",)

    by: Names = Field((), description="A table's key column. May be repeated.")
    order: tuple[Literal["asc", "desc"], ...] = Field(("asc",), description="Once for all keys, or once for each.")
    nulls: tuple[Literal["last", "first"], ...] = Field(("last",), description="Once for all keys, or once for each.")
    key: Literal["abs", "lower", "natural"] | None = Field(
        None, description="Order numbers by magnitude; or text by its lower case, and with natural its digits by value."
    )

    @property
    def folding(self) -> Folding | None:
        return None if self.key == "abs" else self.key

    @property
    def computed_names(self) -> tuple[str, ...]:
        return *super().computed_names, *self.by

    def key_at(self, place: int) -> SortKey:
        """How the key at this place in `by` is compared. `order` and `nulls` are given once for all, or for each."""
        order, nulls = (given[place % len(given)] for given in (self.order, self.nulls))
        return SortKey(0, order == "desc", nulls == "first", self.key == "abs")

    def array_keys(self, data: Schema) -> tuple[SortKey, ...]:
        """For an array of one column: its null mask if it has one, and its values."""
        self.check_key(column := data.columns[0])
        key = replace(self.key_at(0), bits=FOLDED_BITS if self.folding else None)
        return (SortKey(1, descending=key.nulls_first), key) if column.nullable else (key,)

    def check_key(self, column: Column) -> None:
        if self.folding and not column.words:
            detail = f"key={self.key} needs text, and the keys are {key_type_name(column)}. Leave it out."
            raise Problem("invalid_option", detail)
        if self.key == "abs" and (is_text(column) or column.dtype[1] == "M"):
            detail = f"key=abs needs numbers, and the keys are {key_type_name(column)}. Leave it out."
            raise Problem("invalid_option", detail)

    def _clashes(self) -> dict[str, object]:
        return {
            "Give order and nulls once, or once for each by.": not {len(self.order), len(self.nulls)}
            <= {1, len(self.by)},
        }


def is_text(column: Column) -> bool:
    return bool(column.words) or column.dtype[1] in "SU"


def key_type_name(column: Column) -> str:
    return "text" if is_text(column) else type_name(column.dtype)
