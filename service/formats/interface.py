"""What the engine and a format ask of one another.

A table travels as *cells*: an Arrow table in the form that gives its own format back unchanged. For
Arrow and Parquet those are the real columns; for CSV, each cell's text. Only what is computed on,
or written in another format, is typed. A text table that is answered with all its columns is not even
split into cells: see `TextTableReader`.

Bad input raises `service.core.errors.Problem`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from gpu.memory.units import MIB, ceil_div
from gpu.tasks import Task
from service.formats.helper_budget import HelperBudget
from service.formats.text_options import TextOptions

T = TypeVar("T")
# What a column is typed for: to be written in another format, computed on, sorted by or grouped by.
Purpose = Literal["conversion", "values", "keys", "groups"]

_WORKING_BYTES = 8 * MIB  # for one batch
_BYTES_PER_COLUMN = 8 << 10  # a batch costs some time for each column, however few rows it has
_COPIES = 4  # of its encoded rows, on the way
_TEXT_GROWTH = 4


def sample_rows(is_key: bool) -> int:
    return 1 << (16 if is_key else 10)


class Sink(Protocol):
    """A file that is written from start to end. pyarrow's writers take it as it is."""

    closed: bool

    def write(self, data: bytes | memoryview | pa.Buffer) -> int:
        """The data may be read later, so it must not change."""

    def tell(self) -> int: ...

    def flush(self) -> None: ...


class AnswerRows(Protocol):
    """The answer's rows, which are put together only as they are asked for."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def rows(self) -> int: ...

    @property
    def whole(self) -> pa.RecordBatch | None:
        """All the rows, if they lie in the sink already, just where Arrow IPC has them as one batch."""

    def packed(self, column: int) -> Iterator[pa.Buffer]:
        """The values of a large_binary column with no nulls, one after another, in pieces of whole values."""

    def map(
        self,
        encode: Callable[[pa.RecordBatch], T],
        *,
        columns: Sequence[int] | None = None,
        batch_bytes: int = 4 << 20,
        growth: int = 0,
        as_held: bool = False,
    ) -> Iterator[T]:
        """`encode` of each batch, in order and in parallel. It may be called again; with no rows it gives nothing.

        A batch has about `batch_bytes` of cells, or one row. `encode` may allocate `growth` times its
        batch's size. All batches of a dictionary column have the same dictionary. `as_held` leaves
        a column in whichever equivalent of its type the job holds it.
        """


class Reading(NamedTuple):
    """How a table of text will be read."""

    on_card: bool  # its rows are found there
    keeps_rows: bool
    cell_bytes: int  # of the columns that are read, as text


class TableReader(ABC):
    """Its constructor takes little time and memory however far the data would expand."""

    schema: pa.Schema  # of the cells
    rows: int  # at most
    is_view = False  # its cells lie in the data
    marks_cells = False  # its fields' metadata is only for `write_back`
    own_formats: tuple[str, ...] = ()  # those that `write_back` writes
    codec: str | None = None  # Parquet's commonest

    @abstractmethod
    def __init__(self, data: pa.Buffer, format: str, options: TextOptions, memory: HelperBudget) -> None: ...

    @abstractmethod
    def cell_bytes(self, columns: Sequence[int]) -> int:
        """About how large these columns' cells are, and rather more than less, without decoding them."""

    def batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """These columns' cells, valid, in batches of bounded size. The caller copies those that are not views.

        Parquet is read by the column instead.
        """
        raise NotImplementedError

    def sample(self, columns: Sequence[int], keys: Sequence[int]) -> list[pa.Array]:
        """For a plan: these columns' first cells. Those of the `keys` are the more useful the more there are."""
        first = next(iter(self.batches(columns)), None) if columns else None
        if first is None:
            return [pa.nulls(0, self.schema.field(at).type) for at in columns]
        return [cells[: sample_rows(at in keys)] for at, cells in zip(columns, first.columns, strict=True)]

    def working_bytes(self, columns: Sequence[int], way: Reading) -> int:
        """For a plan: the most that reading these columns takes meanwhile."""
        return 0

    def merging_bytes(self, column: int) -> int:
        """For a plan: what stays charged for making one dictionary of a column's."""
        return 0

    def will_write_back(self, as_declared: Sequence[int]) -> None:  # noqa: B027
        """Comes before anything is measured. All columns but those `as_declared` may then be held in smaller types."""

    def typed(self, column: int, cells: pa.ChunkedArray, computed: bool) -> pa.ChunkedArray:
        """The column's values. If it is only converted, and not `computed` on, it stays text where there is doubt."""
        return cells

    def compared(self, column: int, cells: pa.ChunkedArray, as_groups: bool) -> pa.ChunkedArray:
        """Its values to sort or group by, among which no two that differ have been made equal."""
        return self.typed(column, cells, computed=True)

    def write_back(self, answer: AnswerRows, format: str, sink: Sink) -> None:
        """Its columns are cells, or typed ones that the job has made, which are never plain text or bytes."""
        raise NotImplementedError


class Workspace(Protocol):
    """Large arrays that the worker can reach, and the worker. They are in the budget, or with `spill` in files."""

    has_card: bool

    def array(self, dtype: DTypeLike, count: int) -> NDArray[Any]: ...

    def release(self, *arrays: NDArray[Any]) -> None:
        """Those from `array` or `run`, which otherwise last as long as the job. Nothing may use them afterwards."""

    def keep(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], size: int) -> list[pa.ChunkedArray]:
        """The batches' columns, for as long as the job lasts. `size` is about what they take."""

    def suits_card(self, task: Task, text: NDArray[np.uint8]) -> bool:
        """Whether there is a card that the task fits and that can reach the text. If not, use the NumPy twin."""

    def run(self, task: Task, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Has the worker run a task, and returns its results at their true lengths."""


class RowRanges(NamedTuple):
    text: NDArray[np.uint8]  # part of the reader's data, or an array of the workspace
    starts: NDArray[np.int64]  # of the workspace. With no `stops`, it has one more item: where the last row stops
    stops: NDArray[np.int64] | None = None
    terminator: bytes = b""  # is added to each row


class TextTableReader(TableReader):
    """A table whose rows are ranges of text. They are moved as they are, and only the cells computed on are parsed."""

    workspace: Workspace  # set before anything is decoded
    reads_columns = False  # a conversion calls `read_columns` in place of `batches`

    def read_ahead(self, names: Sequence[str] | None, format: str) -> None:
        """Comes before the schema is asked for, which may take reading every row. `format` is the answer's.

        `names` are the columns to be computed on, as the options have them, unless the answer leaves columns out.
        """

    @abstractmethod
    def keeps_rows(self, format: str) -> bool:
        """Whether an answer in this format, with all the columns, is made of the rows as they are."""

    @abstractmethod
    def find_rows(self, columns: Sequence[int]) -> RowRanges:
        """Refuses malformed rows, and notes where these columns' cells are."""

    def read_columns(self, columns: Sequence[int]) -> int:
        """As `find_rows`, where only the number of rows is wanted."""
        raise NotImplementedError

    @abstractmethod
    def found_column(self, column: int, purpose: Purpose) -> pa.ChunkedArray:
        """The values of a column that `find_rows` was given. It is asked once for each purpose."""

    def cell_ranges(self, rows: RowRanges) -> RowRanges | None:
        """Where the text of the one column lies, if that is each of these rows as it stands."""
        return None

    @abstractmethod
    def finder(self, columns: Sequence[int]) -> Task | None:
        """For a plan: any task that finds the rows, for a job that computes on these columns."""

    def is_plain(self, column: int, cells: pa.Array, values: pa.Array) -> bool:
        """For a plan: whether a column that begins so is typed straight into the workspace."""
        return not (values.type.num_fields or pa.types.is_boolean(values.type))

    def forget_cells(self) -> None:
        """No more columns will be asked for."""

    def margins(self) -> tuple[int, int] | None:
        """If `write_rows`, with no columns added, changes no row: the bytes before them, and the most after them."""
        return None

    @abstractmethod
    def write_rows(self, answer: AnswerRows, sink: Sink) -> None:
        """The first column is the rows' text, as large binary. Any others are typed ones that the job has added.

        One with the name of a column of the table takes its place. Only a format with lists gets such a one.
        """


# Writes typed columns. It refuses one that its format cannot hold with 422, naming the column.
TableWriter = Callable[[AnswerRows, str, TextOptions, Sink], None]


def encoded_batches(
    answer: AnswerRows, columns: Sequence[int], row_bytes: int, encode: Callable[[pa.RecordBatch], T]
) -> Iterator[T]:
    """For rows that come out far larger than they are held: `row_bytes` each, however little they hold."""
    held = sum(_least_bits(answer.schema.field(column).type) for column in columns)
    growth = _COPIES * (_TEXT_GROWTH + ceil_div(8 * row_bytes, max(1, held)))
    size = max(1, _WORKING_BYTES // growth, _BYTES_PER_COLUMN * len(columns))
    return answer.map(encode, columns=columns, batch_bytes=size, growth=growth)


def _least_bits(kind: pa.DataType) -> int:
    if pa.types.is_struct(kind):
        return sum(_least_bits(field.type) for field in kind)
    try:
        return int(kind.bit_width)
    except ValueError:
        return 0 if pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind) else 32  # an offset
