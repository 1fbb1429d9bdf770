"""Tasks on items that are in order, or that should be.

Those with rows take them in C order and have no window. `Arrange` brings other layouts to that, and back.
"""

from functools import cached_property
from math import prod
from typing import Literal, Self

from msgspec.structs import replace

from gpu.memory.units import ceil_div
from gpu.tasks.base import INDEX, MASK, BaseRowTask, BaseTask, Slot, width
from gpu.tasks.rows import SortKey
from gpu.window import Window

RankMethod = Literal["average", "min", "max", "dense", "ordinal"]
QuantileMethod = Literal["linear", "lower", "higher", "nearest", "midpoint"]

# For fewer items, or more quantiles, a sort is as fast as the rounds of a selection.
_FEWEST_SELECTED_ITEMS = 1 << 15
_MOST_SELECTED_QUANTILES = 15


class FindRuns(BaseTask, frozen=True, kw_only=True, tag=True):
    """Where each run of equal rows starts, and then the number of rows: the boundaries of ragged rows.

    Rows are equal if a sort would not tell them apart, so both zeros are, and all NaNs. Floats are little-endian.
    """

    columns: tuple[str, ...]
    count: int

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(Slot(dtype, self.count) for dtype in self.columns)

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return (Slot(INDEX, self.count + 1),)

    def fitted(self, reads: tuple[Slot, ...]) -> Self:
        return replace(self, count=reads[0].length)

    def scaled(self, by: int, over: int) -> Self:
        return replace(self, count=ceil_div(self.count * by, over))


class Distinct(BaseRowTask, frozen=True, kw_only=True, tag=True):
    """Reads one sorted row, little-endian. For each run of equal keys: its `returned` columns, and then its length."""

    keys: tuple[SortKey, ...]
    returned: tuple[int, ...]
    last: bool = False  # of each run, else its first item
    counts: bool = False

    @cached_property
    def kept(self) -> int:
        return min(self.count, 1 << 8 * sum(width(self.columns[key.column]) for key in self.keys))

    @cached_property
    def results(self) -> tuple[str, ...]:
        return (*(self.columns[column] for column in self.returned), *[INDEX] * self.counts)


class Rank(BaseRowTask, frozen=True, kw_only=True, tag=True):
    """Ranks from 1 within sorted rows, which lie one after another, little-endian.

    The last column has the positions that the sort gave, and each rank goes back there. The target is in one piece.
    """

    keys: tuple[SortKey, ...]
    method: RankMethod
    positions_in_rows: bool = True  # else among all items, as when the rows are groups that one sort brought together

    @cached_property
    def results(self) -> tuple[str, ...]:
        return ("<f8" if self.method == "average" else INDEX,)


class StridedTask(BaseRowTask, frozen=True, kw_only=True):
    """Works along any axis, and has results even for no items."""

    @cached_property
    def stride(self) -> int:
        """From one item of a row to the next."""
        return 1 if self.axis is None else prod(self.shape[self.axis + 1 :])

    @cached_property
    def is_empty(self) -> bool:
        return not any(slot.length for slot in self.writes)


class FindDisorder(StridedTask, frozen=True, kw_only=True, tag=True):
    """The flat index of the first item that should come before the previous one of its row, or -1.

    The keys are whole columns, in either byte order.
    """

    keys: tuple[SortKey, ...]
    refuses: bool = False  # it raises `Refused` in place of giving an index

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return (Slot(INDEX, 1),)


class Quantile(StridedTask, frozen=True, kw_only=True, tag=True):
    """Quantiles of each ascending row, as NumPy's, with `q` as the first axis. The items are little-endian.

    A second column is the null mask, by which nulls were sorted last. Nulls and NaT are skipped, and the results then
    have a mask too, for rows with no values. Without a mask such a row gives NaN or NaT, and integers are `Refused`.
    """

    q: tuple[float, ...]
    method: QuantileMethod
    by_row: bool = False  # `q` is the last axis instead
    selects: bool = False  # the items are in any order; see `can_select`

    @cached_property
    def interpolates(self) -> bool:
        return self.method in ("linear", "midpoint")

    @cached_property
    def can_select(self) -> bool:
        [dtype, *masks] = self.columns
        is_plain = self.rows == 1 and self.ragged_rows is None and not masks and dtype[0] != ">" and dtype[1] in "biuf"
        return is_plain and self.count >= _FEWEST_SELECTED_ITEMS and len(self.q) <= _MOST_SELECTED_QUANTILES

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        [dtype, *masks] = self.columns
        result = "<f8" if self.interpolates and dtype[1] not in "mM" else dtype
        return tuple(Slot(one, self.rows * len(self.q)) for one in (result, *[MASK] * len(masks)))


class Search(BaseTask, frozen=True, kw_only=True, tag=True):
    """Where each needle would go among the sorted items, which it reads second. Any two types compare exactly."""

    needles: Slot
    sorted: Slot
    right: bool = False
    descending: bool = False
    divisors: tuple[int, int] = (1, 1)  # of the needles and of the sorted items: they bring times to one unit

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return self.needles, self.sorted

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        return (Slot(INDEX, self.needles.length),)

    def fitted(self, reads: tuple[Slot, ...]) -> Self:
        return replace(self, needles=reads[0], sorted=reads[1])

    def scaled(self, by: int, over: int) -> Self:
        return replace(self, needles=self.needles._replace(length=ceil_div(self.needles.length * by, over)))


class Arrange(BaseTask, frozen=True, kw_only=True, tag=True):
    """`items.reshape(shape).transpose(axes)[:limit][slice(*cut)]`, in C order. Flat items may turn out fewer."""

    dtype: str  # of at most 8 bytes
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None
    limit: int | None = None
    cut: tuple[int | None, int | None, int | None] | None = None

    @cached_property
    def order(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.shape)))

    @cached_property
    def full_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @cached_property
    def window(self) -> Window:
        return self._window_of(self.full_shape[0])

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        return self.window.length, *self.full_shape[1:]

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        return (Slot(self.dtype, prod(self.shape)),)

    @cached_property
    def writes(self) -> tuple[Slot, ...]:
        if len(self.shape) > 1:
            return (Slot(self.dtype, prod(self.result_shape)),)
        # A slice such as -5:3 takes most where the items end at one of its bounds.
        bounds = (abs(bound) + beyond for bound in (self.cut or ())[:2] if bound is not None for beyond in (0, 1))
        lengths = (min(length, self.shape[0]) for length in (*self.shape, *bounds))
        return (Slot(self.dtype, max(self._window_of(length).length for length in lengths)),)

    def fitted(self, reads: tuple[Slot, ...]) -> Self:
        return replace(self, shape=(reads[0].length,))

    def scaled(self, by: int, over: int) -> Self:
        return replace(self, shape=(ceil_div(self.shape[0] * by, over), *self.shape[1:]))

    def _window_of(self, length: int) -> Window:
        return Window.of(range(length)[: self.limit][slice(*self.cut or (None,))])
