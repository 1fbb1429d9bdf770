"""Which failures are worth another try, and after how long."""

import random

from sortyard._errors import Error, OutOfMemory, Unavailable

ATTEMPTS = 6
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0


def delay(error: Error, attempt: int) -> float | None:
    """None if the error stands. `attempt` counts from 1."""
    passing = isinstance(error, Unavailable) or (isinstance(error, OutOfMemory) and error.retryable)
    if not passing or attempt >= ATTEMPTS or not error._may_repeat:
        return None
    # Jitter keeps clients that were refused together from coming back together.
    return min(max(_FIRST_DELAY * 2.0 ** (attempt - 1), error._retry_after), _LONGEST_DELAY) * random.uniform(1, 1.25)
