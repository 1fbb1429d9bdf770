"""A NumPy array in and a fresh one out, through a server on loopback, beside NumPy itself."""

from functools import partial
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.report import check, heading, milliseconds, row, timed
from benchmarks.server import serving


def _post(http: httpx.Client, keys: NDArray[Any]) -> NDArray[Any]:
    response = http.post("/v1/sort", params={"dtype": keys.dtype.name}, content=keys.tobytes())
    return np.frombuffer(response.raise_for_status().content, keys.dtype)


def run(count: int) -> None:
    heading("End to end, ms", "", "Sortyard", "NumPy")
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, count, np.int32)
    with serving() as url, httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
        ours, result = timed(partial(_post, http, keys), 1)
    theirs, expected = timed(partial(np.sort, keys), 1, warm_up=False)
    check(np.array_equal(result, expected), "sort")
    row([f"sort {count:,} int32", milliseconds(ours), milliseconds(theirs)])
