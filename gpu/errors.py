"""Every way in which a job can fail inside the worker."""

from typing import Literal

Resource = Literal["device", "host", "disk"]
Flaw = Literal["not sorted", "empty row"]


class OutOfMemory(Exception):
    """A budget, or the memory that is really free, is too small."""

    def __init__(self, resource: Resource, required: int | None, available: int | None) -> None:
        super().__init__(f"out of {resource} memory: need {required}, have {available}")
        self.resource = resource
        self.required = required
        self.available = available


class Overflow(Exception):
    """An integer result does not fit its type; `index` is the first in the scan's direction."""

    def __init__(self, index: int, step: int = 0) -> None:
        super().__init__(f"overflow at index {index}")
        self.index = index
        self.step = step


class Refused(Exception):
    """The data has no answer. `index` is that of the first item or row with the flaw."""

    def __init__(self, flaw: Flaw, index: int) -> None:
        super().__init__(f"{flaw} at index {index}")
        self.flaw = flaw
        self.index = index


class FileFault(Exception):
    """One of the job's files could not be read or written, for another reason than space."""


class Cancelled(Exception):
    """Nobody waits for the job any more."""


class DeviceError(Exception):
    """The device is missing, or can no longer be trusted by this process."""


class InputMissing(Exception):
    """An input was to be in the cache, or to arrive in time, and did not."""
