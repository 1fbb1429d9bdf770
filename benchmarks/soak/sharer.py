"""A caller's use of shared memory, through the Python client."""

import numpy as np

import sortyard
from benchmarks.soak.ledger import Fault, Ledger
from benchmarks.soak.target import Target

_FEWEST_ITEMS = 1 << 17  # that the client shares


class Sharer:
    def __init__(self, target: Target, ledger: Ledger, tenant: int, random: np.random.Generator) -> None:
        self._target, self._ledger, self._key, self._random = target, ledger, target.keys[tenant], random
        self._client: sortyard.Client | None = None

    def act(self, kills: int) -> None:
        """`kills` is how often the service has been killed so far."""
        client = self._client = self._client or sortyard.Client(f"unix://{self._target.socket}", self._key)
        keys = self._random.integers(-(10**9), 10**9, self._random.integers(_FEWEST_ITEMS, 3 * _FEWEST_ITEMS))
        try:
            if self._random.random() < 0.5:
                is_right = np.array_equal(client.sort(keys), np.sort(keys))
            else:
                items, out = client.empty((2, keys.size), keys.dtype)
                items[:] = keys
                is_right = np.array_equal(client.scan(items, out=out), keys.cumsum())
        except sortyard.Error as error:
            self._ledger.ended(f"{error.status} {error.code}" if error.status else "connection lost")
            is_passing = isinstance(error, sortyard.Unavailable) or getattr(error, "retryable", False)
            if not (is_passing or error.code == "worker_crashed" or kills != self._target.kills):
                self._ledger.fault(Fault.CONTRACT, f"through shared memory: {error}")
            return
        self._ledger.ended("succeeded" if is_right else "wrong")
        self._ledger.count("Answers through shared memory")
        if not is_right:
            self._ledger.fault(Fault.WRONG, f"{keys.size:,} items through shared memory")

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None
