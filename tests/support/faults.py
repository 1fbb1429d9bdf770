"""Faults are armed by a file, so that one outlives the process that it kills."""

import json
import os
from pathlib import Path


def arm(folder, name, times=1, **details):
    draft = folder / f"{name}.draft"
    draft.write_text(json.dumps({"times": times, **details}))
    draft.rename(folder / name)


def is_armed(name):
    return (Path(os.environ["TEST_FAULTS"]) / name).exists()


def take(name):
    """The fault's details if it is armed, using it up once."""
    folder = Path(os.environ["TEST_FAULTS"])
    try:
        fault = json.loads((folder / name).read_text())
    except FileNotFoundError:
        return None
    if fault["times"] > 1:
        arm(folder, name, **fault | {"times": fault["times"] - 1})
    else:
        (folder / name).unlink(missing_ok=True)
    return fault


def strikes(name):
    """Counts a call, and says whether it is one of those that should fail."""
    fault = take(name)
    return fault is not None and fault["times"] <= fault["last"]
