"""Seeded arrays that are rich in the values that sorts and scans get wrong."""

import numpy as np
from hypothesis import strategies as st

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
FLOATS = ["f2", "f4", "f8"]
DTYPES = ["?", *INTEGERS, *FLOATS, "M8[ms]", "m8[ns]"]
PATTERNS = ["random", "special", "few", "small", "equal", "sorted", "reversed"]

# Around a warp, a block, and the tiles of the real and the emulated card.
_EDGES = [32, 256, 512, 1536, 2048, 3072, 4096, 5120, 6144, 8192, 10240, 15360, 32768]
sizes = st.integers(0, 70) | st.builds(int.__add__, st.sampled_from(_EDGES), st.integers(-1, 1))


def special_values(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        tiny = info.smallest_subnormal
        values = np.array([0, np.inf, np.nan, 1, tiny, 2 * tiny, info.tiny, info.max], dtype)
        odd_nan = (values[2:3].view(f"u{dtype.itemsize}") + 1).view(dtype)
        return np.concatenate([values, -values, odd_nan, -odd_nan])
    top = 1 << 8 * dtype.itemsize - 1
    return np.array([0, 1, 2, top - 1, top, top + 1, 2 * top - 1], f"u{dtype.itemsize}").view(dtype)


def make(dtype, size, pattern="random", seed=0):
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(size) < {"equal": 1, "few": 0.02}.get(pattern, 0.5)
    x = np.frombuffer(random.bytes(size * dtype.itemsize), dtype).copy()
    if pattern == "special":
        chosen = random.random(size) < 0.7
        x[chosen] = random.choice(special_values(dtype), chosen.sum())
    elif pattern == "small":
        x = random.integers(0 if dtype.kind == "u" else -3, 4, size).astype(dtype)
    elif pattern in ("few", "equal") and size:
        x = x[random.integers(0, min(size, 3 if pattern == "few" else 1), size)]
    elif pattern in ("sorted", "reversed"):
        x = x[np.argsort(x, kind="stable")][:: 1 if pattern == "sorted" else -1].copy()
    return x


def arrays(dtypes=DTYPES, patterns=PATTERNS, size=sizes):
    return st.builds(make, st.sampled_from(dtypes), size, st.sampled_from(patterns), st.integers(0, 1000))
