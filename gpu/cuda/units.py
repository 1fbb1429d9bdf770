"""Every specialisation of the kernel files. All are built at start, so no job waits for one."""

from pathlib import Path
from typing import NamedTuple

from gpu.cuda.tuning import SCAN_ITEMS, SCAN_THREADS, Tuning

SOURCE_DIR = Path(__file__).parent / "kernels"

_KEY_TYPES = [(1, False), (2, False), (4, False), (8, False), (2, True), (4, True), (8, True)]


class Unit(NamedTuple):
    source: str
    kernels: tuple[str, ...]
    macros: dict[str, int]
    variant: tuple[int, ...] = ()  # tells apart the kernels that share a name
    shared_bytes: int = 0


def units(tuning: Tuning) -> list[Unit]:
    scan = {"THREADS": SCAN_THREADS, "ITEMS": SCAN_ITEMS, "RESIDENT_BLOCKS": 4}
    scan_shared = SCAN_THREADS * (SCAN_ITEMS + 1) * 8
    plain_scans = ("scan_integer_sum", "scan_integer_prod", "scan_float_sum", "scan_extreme")
    found = [
        Unit("scan.cu", plain_scans, scan, (), scan_shared),
        Unit("scan_wide.cu", ("scan_wide_sum", "scan_wide_prod"), scan, (), scan_shared),
        Unit("rearrange.cu", ("gather", "transpose", "swap_bytes", "widen"), {}),
        Unit("probe.cu", ("echo",), {}),
    ]
    for size, is_float in _KEY_TYPES:
        key = {"KEY_BYTES": size, "KEY_IS_FLOAT": int(is_float), "THREADS": tuning.threads}
        found.append(Unit("histogram.cu", ("count_digits", "offset_bins"), key, (size, is_float)))
        macros = key | {"ITEMS": tuning.block_sort_items(size)}
        shared = tuning.block_sort_shared_bytes(size)
        found.append(Unit("block_sort.cu", ("block_sort",), macros, (size, is_float), shared))
        for payload in (0, 4, 8):
            macros = key | {"PAYLOAD_BYTES": payload, "ITEMS": tuning.pass_items(size, payload), "RESIDENT_BLOCKS": 2}
            shared = tuning.pass_shared_bytes(size, payload)
            found.append(Unit("radix_pass.cu", ("radix_pass",), macros, (size, is_float, payload), shared))
    return found
