from typing import Literal

from pydantic import Field

from service.operations.key_options import KeyOptions


class UniqueOptions(KeyOptions):
    not_taken = ("axis", "group_by", "within", "cluster")

    keep: Literal["first", "last"] = Field("first", description="Which of the items with one key stands for them.")
    counts: bool = Field(False, description="Also give how often each key occurs.")
    top: int | None = Field(None, ge=0, lt=2**62, description="Only this many most frequent keys, with their counts.")
    limit: int | None = Field(None, ge=0, lt=2**62, description="Only the first this many.")
    output: Literal["values", "indices"] = "values"

    @property
    def has_counts(self) -> bool:
        return self.counts or self.top is not None

    @property
    def rows_for_each_group(self) -> int | None:
        return self.limit

    def _clashes(self) -> dict[str, object]:
        return super()._clashes() | {
            "unique has no groups. Name those columns in by.": self.group_by,
            "output=indices returns no columns. Leave out columns.": self.output == "indices" and self.columns,
        }
