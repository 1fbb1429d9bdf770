KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Left free at every allocation: near the very end, drivers swap or hang rather than fail.
HEADROOM = 16 * MIB


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
