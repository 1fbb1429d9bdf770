"""What is known of a dataset's content. None of it is needed to read the dataset."""

from typing import Literal

from pydantic import BaseModel


class SortedBy(BaseModel, frozen=True):
    column: str | None  # None for an array
    order: Literal["asc", "desc"]
    nulls: Literal["last", "first"]
    key: Literal["abs", "lower", "natural"] | None


class Facts(BaseModel, frozen=True):
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    columns: tuple[str, ...] | None = None
    sorted_by: tuple[SortedBy, ...] | None = None
    # Text may be typed in another way when it is read again, and then its order is another too.
    keys_keep_their_types: bool = False
    was_inspected: bool = False
