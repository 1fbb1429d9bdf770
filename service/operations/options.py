"""The query options that routes and operations share. Anything unknown is refused, never ignored."""

import re
from functools import lru_cache
from math import prod
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast
from urllib.parse import parse_qsl

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from gpu.generation import MOST_ITEMS
from gpu.places import Pattern
from service.core.errors import Problem, quote
from service.formats.compression import Compression
from service.formats.compression import of_name as compression_of_name
from service.formats.registry import FormatName
from service.formats.schema import Folding, is_valid_shape, parse_dtype
from service.formats.text_options import TEXT_OPTIONS, TextOptions
from service.workers.fairness import Priority


def _parse_shape(text: str) -> tuple[int, ...]:
    parts = text.removesuffix(",").split(",")
    if not all(part.strip().isdecimal() for part in parts) or not is_valid_shape(shape := tuple(map(int, parts))):
        raise ValueError("use lengths with commas between, such as 1000 or 20,50")
    return shape


def _parse_axis(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise ValueError("use a whole number, or none") from None


def _parse_slice(text: str) -> tuple[int | None, int | None, int | None]:
    match = re.fullmatch(r"(-?\d{1,30})?:(-?\d{1,30})?(?::(-?\d{1,30})?)?", text, re.ASCII)
    if not match or (match[3] and not int(match[3])):
        raise ValueError("use START:STOP:STEP as in Python, such as :10 or ::-1, with a step other than 0")
    # No axis is so long, and the bounds then fit a message.
    start, stop, step = (max(-(2**62), min(int(part), 2**62)) if part else None for part in match.groups())
    return start, stop, step


AS_TEXT = WithJsonSchema({"type": "string"})
Dtype = Annotated[str, AfterValidator(parse_dtype)]
Shape = Annotated[tuple[int, ...], BeforeValidator(_parse_shape), AS_TEXT]
Slice = Annotated[tuple[int | None, int | None, int | None], BeforeValidator(_parse_slice), AS_TEXT]
Axis = Annotated[int | None, BeforeValidator(_parse_axis), AS_TEXT]
Names = tuple[str, ...]
ValueDtype = Annotated[Dtype | None, Field(description="Raw data is all keys, then all values of this type.")]
Ttl = Annotated[float | None, Field(gt=0, le=10**10, description="Seconds until the dataset is deleted.")]

_COMMONEST = ("group_by", "columns", "axis", "format", "path", "out_path", "dataset", "store")
_FOR_ARRAYS = ("dtype", "shape", "value_dtype", "offsets")
FOR_TABLES = ("group_by", "columns", "within", "lines", *TEXT_OPTIONS)
_NOT_ON_THE_CLUSTER = ("dataset", "generate", "store", "slice", "within", "lines", *_FOR_ARRAYS, *TEXT_OPTIONS)


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def documented(cls) -> list[str]:
        return list(cls.model_fields)


class _Layout(Query):
    dtype: Dtype | None = Field(None, description="The items' type, such as int32. Makes an untyped body raw.")
    shape: Shape | None = Field(None, description="Lengths with commas between, in C order.")


class DatasetOptions(_Layout):
    value_dtype: ValueDtype = None
    size: int | None = Field(None, ge=0, lt=2**62, description="Opens an upload of this many bytes, sent in parts.")
    durable: bool = Field(True, description="false keeps it in memory only.")
    ttl: Ttl = None


class PartOptions(Query):
    offset: int = Field(0, ge=0, description="Where in the dataset the body belongs.")


class RowsOptions(Query):
    slice: Slice | None = Field(None, description="START:STOP:STEP of the rows, or of an array's first axis.")
    columns: Names = Field((), description="A table's columns to return. May be repeated.")
    format: FormatName | None = Field(None, description="The answer's format. By default Accept, else the dataset's.")


class WaitOptions(Query):
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for the job to finish.")


class JobOptions(_Layout):
    """What every operation takes. Each has a subclass for the rest."""

    for_tables: ClassVar[tuple[str, ...]] = ()  # which of a subclass's options name a table's columns
    not_taken: ClassVar[tuple[str, ...]] = ()  # which of these options have no meaning for a subclass

    axis: Axis = Field(-1, description="An array's axis; `none` flattens in C order.")
    offsets: str | None = Field(None, description="The array of a .npz that holds the boundaries of ragged rows.")
    format: FormatName | None = Field(None, description="The answer's format. By default Accept, else the input's.")
    compression: Literal["gzip", "zstd", "snappy", "none"] | None = Field(
        None, description="Of the answer; for Parquet its codec. By default from an out_path that ends in .gz or .zst."
    )
    row_group_rows: int | None = Field(None, ge=1, lt=2**31, description="Rows in each row group of a Parquet answer.")
    dataset: str | None = Field(None, description="Read this dataset, with no body.")
    path: Names | None = Field(None, description="Read a file, folder or glob, with no body. May be repeated.")
    generate: Pattern | None = Field(None, description="Make the input from dtype, shape and seed, with no body.")
    seed: int | None = Field(None, ge=0, lt=2**64, description="For generate=random. By default 0.")
    slice: Slice | None = Field(None, description="START:STOP:STEP of the result's first axis, as in Python.")
    spill: bool | None = Field(None, description="Run a job that does not fit in pieces. By default SORTYARD_SPILL.")
    cluster: bool = Field(False, description="Run on the Dask cluster. path and out_path are folders of parts.")
    priority: Priority = Field("normal", description="Its place among the caller's waiting jobs.")
    timeout: float | None = Field(None, gt=0, le=10**9, description="Seconds from the end of the upload to the answer.")
    out_path: str | None = Field(None, description="Write the answer to this file under the data root.")
    overwrite: bool = Field(False, description="Let out_path replace a file, or a folder of parts.")
    parts: int | None = Field(None, ge=1, le=2**18, description="Make out_path a folder of this many parts.")
    manifest: bool | None = Field(None, description="Whether that gets _manifest.json. By default only on the cluster.")
    store: bool = Field(False, description="Keep the answer as a dataset.")
    durable: bool | None = Field(None, description="With store: false keeps it in memory only.")
    ttl: Ttl = None

    group_by: Names = Field((), description="Work within groups of a table's rows. May be repeated.")
    columns: Names = Field((), description="A table's columns to return. May be repeated.")
    within: str | None = Field(None, description="Work within each list of this column.")
    types: Names = Field((), description="NAME:TYPE of a column of CSV or JSON. May be repeated.")
    lines: bool = Field(False, description="The data is lines of any bytes: a table of the one column `line`.")
    delimiter: str | None = Field(None, description="Of CSV. This and the next five override detection.")
    decimal: str | None = Field(None, description="The decimal mark of CSV.")
    encoding: str | None = Field(None, description="Of CSV or JSON, such as cp1252.")
    header: bool | None = Field(None, description="Whether CSV has a row of names.")
    skip_rows: int | None = Field(None, ge=0, lt=2**31, description="Lines of CSV above the table.")
    date_format: str | None = Field(None, description="Of CSV or JSON, as for strptime.")
    quote: Literal["double", "none"] | None = Field(None, description="With none, CSV's quotes are ordinary text.")
    escape: Literal["backslash"] | None = Field(None, description='Inside the quotes of CSV, \\" is a quote.')
    comment: str | None = Field(None, description="Lines of CSV that start so are no rows.")
    first_year: int | None = Field(None, ge=1, le=9900, description="Two-digit years fall in the 100 years from it.")
    escape_formulas: bool = Field(False, description="Make text in a CSV answer safe to open in a spreadsheet.")

    @classmethod
    def documented(cls) -> list[str]:
        """The options that it takes, with the operation's own and the commonest first."""
        own = [name for name in cls.model_fields if name not in JobOptions.model_fields]
        return [name for name in dict.fromkeys([*own, *_COMMONEST, *cls.model_fields]) if name not in cls.not_taken]

    @property
    def source_option(self) -> str | None:
        """The option that takes the place of a body."""
        if self.dataset is not None:
            return "dataset"
        return "path" if self.path is not None else self.generate and "generate"

    @property
    def paths(self) -> Names:
        return self.path or ()

    @property
    def writes_folder(self) -> bool:
        return self.cluster or self.parts is not None

    @property
    def has_manifest(self) -> bool:
        return self.cluster if self.manifest is None else self.manifest

    @property
    def text(self) -> TextOptions:
        named = (*self.computed_names, *self.columns)
        return TextOptions(named=named, **{name: getattr(self, name) for name in TEXT_OPTIONS})

    @property
    def computed_names(self) -> tuple[str, ...]:
        """The columns of a table that are named to be computed on."""
        return self.group_by if self.within is None else (self.within,)

    @property
    def folding(self) -> Folding | None:
        """How text is rewritten before it is compared."""
        return None

    @property
    def rows_for_each_group(self) -> int | None:
        """The most that a table's answer has, if that does not depend on the group's size."""
        return None

    @property
    def moves_whole_records(self) -> bool:
        """If so, a structured .npy file needs no decoding, and is planned as an array."""
        return False

    @property
    def answers_verdict(self) -> bool:
        """If so, the result is the first index that is out of order, or -1, and the answer tells that in JSON."""
        return False

    @property
    def result_format(self) -> FormatName | None:
        """What `format` asks of the operation itself."""
        return "raw" if self.answers_verdict else self.format

    def check_for_table(self) -> None:
        for name in self.given(_FOR_ARRAYS):
            raise Problem("invalid_option", f"{name} is for arrays, and the data is a table. Leave it out.")
        if self.axis not in (-1, 0):
            raise Problem("invalid_option", "axis is for arrays, and the data is a table. Leave it out.")

    def check_for_array(self, has_records: bool, answers_csv: bool) -> None:
        for name in self.given((*self.for_tables * (not has_records), *FOR_TABLES)):
            if not (answers_csv and name == "escape_formulas"):
                about = "CSV" if name in TEXT_OPTIONS else "tables"
                detail = f"{name} is for {about}, and has no meaning for this data. Leave it out."
                raise Problem("invalid_option", detail)

    def given(self, names: tuple[str, ...]) -> list[str]:
        """A default that is spelled out, as the OpenAPI page does, asks for nothing."""
        fields = type(self).model_fields
        return [name for name in names if name in fields and getattr(self, name) != fields[name].default]

    def _clashes(self) -> dict[str, object]:
        """Each refusal, and whether it applies."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _compress_as_named(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not (named := compression_of_name(given.get("out_path") or "")):
            return given
        if (asked := given.get("compression")) not in (None, "none", named):
            raise Problem("invalid_option", f"out_path's ending means compression={named}. Change one or the other.")
        return given | {"compression": asked or named}

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        inputs = [self.dataset, self.path, self.generate]
        clashes = {
            "Give only one of dataset, path and generate.": inputs.count(None) < len(inputs) - 1,
            "generate needs dtype and shape.": self.generate and None in (self.dtype, self.shape),
            f"generate makes at most {MOST_ITEMS:,} items.": self.generate and prod(self.shape or ()) > MOST_ITEMS,
            "seed needs generate=random.": self.seed is not None and self.generate != "random",
            "Give store or out_path, not both.": self.store and self.out_path is not None,
            "overwrite needs out_path.": self.overwrite and self.out_path is None,
            "parts needs out_path, which becomes their folder.": self.parts and self.out_path is None,
            "manifest needs parts or cluster=true.": self.manifest is not None and not self.writes_folder,
            "durable and ttl need store=true.": not self.store and (self.durable, self.ttl) != (None, None),
            "format=lines needs lines=true.": self.format == "lines" and not self.lines,
            "Give within or group_by, not both.": self.within is not None and self.group_by,
        }
        for detail, clash in (clashes | self._clashes()).items():
            if clash:
                raise Problem("invalid_option", detail)
        if self.cluster:
            self._check_for_cluster()
        for name in self.given(self.not_taken):
            raise Problem("invalid_option", f"{name} has no meaning for this operation. Leave it out.")
        return self

    def _beyond_the_cluster(self) -> dict[str, object]:
        """What the cluster cannot do, and whether it is asked for."""
        return {"this operation": True}

    def compression_around(self, format: str) -> Compression | None:
        """Of an answer in this format. Parquet has its codec inside."""
        asked = self.compression
        if self.row_group_rows and format != "parquet":
            raise Problem("invalid_option", "row_group_rows is only for Parquet answers. Give format=parquet.")
        if asked is None or asked == "none" or format == "parquet":
            return None
        if asked == "snappy":
            raise Problem("invalid_option", "compression=snappy is only for Parquet answers. Use gzip or zstd.")
        if format == "raw" and self.store:
            detail = "Compressed raw bytes could not be used as a dataset. Give format=npy, or leave out compression."
            raise Problem("invalid_option", detail)
        return asked

    def _check_for_cluster(self) -> None:
        given = dict.fromkeys(self.given(_NOT_ON_THE_CLUSTER), True)
        for what, is_asked in (given | self._beyond_the_cluster()).items():
            if is_asked:
                raise Problem("invalid_option", f"The cluster does not support {what}. Leave it out, or use one node.")
        if self.path is None or self.out_path is None:
            raise Problem("invalid_option", "cluster=true needs path and out_path, both folders of parts.")


Q = TypeVar("Q", bound=Query)


def parse_query(model: type[Q], query: bytes) -> Q:
    return cast(Q, _parse(cast(Any, model), query))


@lru_cache(maxsize=256)
def _parse(model: type[Query], query: bytes) -> Query:
    given: dict[str, Any] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name not in model.model_fields:
            known = ", ".join(model.model_fields) or "none"
            raise Problem("invalid_option", f"There is no option {quote(name)} here. The options are: {known}.")
        if name == "path" or isinstance(model.model_fields[name].default, tuple):
            given.setdefault(name, []).append(value)
        elif name in given:
            raise Problem("invalid_option", f"{name} is given more than once. Give it once.")
        else:
            given[name] = value
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name, reason = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        raise Problem("invalid_option", f"{name}={quote(first['input'])} is not valid: {reason}.") from None
