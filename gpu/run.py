"""What a back end is given for one attempt at a task, and how it lists the tasks that it can do."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from gpu.places import Extents, Source
from gpu.relay import Relay
from gpu.segments import Flow

Stage = Literal["copy_in", "compute", "copy_out"]
# The true length of each result, from a task whose results may be shorter than their room.
Lengths = list[int] | None


class Run(NamedTuple):
    sources: Sequence[Source]  # of each slot that the task reads. They are never changed
    targets: Sequence[Extents]
    block: int  # the address of the task's working memory
    enter: Callable[[Stage], None]  # called often, as a sign of life; raises Cancelled
    relay: Relay | None = None  # for a piece of a long scan
    offer: Callable[[range], None] | None = None  # told of a part of the block that lies idle between two pieces
    flow: Flow | None = None  # for places in a segment


class Implementation(NamedTuple):
    """How one back end does one type of task."""

    working_bytes: Callable[..., int]
    run: Callable[..., Any]
