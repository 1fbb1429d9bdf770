"""What the driver and the tasks know of a job's input."""

from msgspec import Struct


class Part(Struct, frozen=True):
    path: str
    stamp: tuple[int, int]  # its size and time: a task that is redone must read the same bytes
    rows: int
    size: int  # about what the columns that are needed take in memory
    schema: bytes  # of those columns: Arrow's, or else a .npy header
    codec: str | None = None
    is_odd: bool = False  # its types must be widened to the layout's


class Layout(Struct, frozen=True):
    """What the parts have in common."""

    schema: bytes | None  # none for .npy
    columns: tuple[str, ...]  # to keep while sorting; none means all
    codec: str | None
