"""Every specialisation of the kernel files. All are built at start, so no job waits for one."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gpu import csv_grammar, selection
from gpu.cuda.tuning import (
    CSV_CHUNK,
    LONGEST_SHORT_RUN,
    RANK_TILE_BITS,
    REPAIR_ITEMS,
    REPAIR_THREADS,
    SPLIT_ITEMS,
    Tuning,
)

SOURCE_DIR = Path(__file__).parent / "kernels"

_KEY_TYPES = [(1, False), (2, False), (4, False), (8, False), (2, True), (4, True), (8, True)]
_MARKING = ("mark_changes", "mark_rows", "count_marks", "offset_marks", "index_marks", "span_marks")
_RANKING_TEXT = ("start_ranking", "match_pivots", "match_long_pivots", "make_text_keys", "count_ties", "regroup_ties")


class Unit(NamedTuple):
    source: str
    kernels: tuple[str, ...]
    macros: dict[str, int]
    variant: tuple[int, ...] = ()  # tells apart the kernels that share a name
    shared_bytes: int = 0


def units(tuning: Tuning) -> list[Unit]:
    return [
        *_scan_units(tuning),
        *(unit for size, is_float in _KEY_TYPES for unit in _sort_units(tuning, size, is_float)),
        Unit("rearrange.cu", ("gather", "take_field", "copy_strided", "swap_bytes", "widen"), {}),
        Unit("generate.cu", ("generate",), {}),
        Unit("rows.cu", ("list_tiles", "list_windows", "mark_heads"), {}),
        Unit(
            "runs.cu",
            (*_MARKING, "list_marks", "take_runs", "rank_runs", "scatter_ranks"),
            {"THREADS": tuning.threads, "RANK_TILE": 1 << RANK_TILE_BITS},
        ),
        Unit("search.cu", ("first_descent", "search_sorted"), {}),
        Unit("filling.cu", ("mark_present", "take_items", "take_row_ends"), {}),
        Unit("quantile.cu", ("take_quantile",), {}),
        Unit("gather_text.cu", ("measure_values", "offset_values", "list_window_values", "copy_values"), {}),
        Unit("join_chunks.cu", ("join_offsets", "join_views"), {}),
        Unit("rank_text.cu", _RANKING_TEXT, {}),
        _csv_unit(),
        Unit("json_rows.cu", ("mark_lines", "mark_items", "read_records"), {}),
        Unit("probe.cu", ("echo",), {}),
    ]


def _csv_unit() -> Unit:
    named = ["START", "AFTER_QUOTATION", "AFTER_QUOTED", "COMMENT", "QUOTATION", "BROKEN"]
    named += ["FILLED", "SURPLUS", "LOOSE", "MULTILINE", "FLAG_BITS", "MOST_CELLS", "EMPTY", "PARSED", "UNPARSED"]
    named += ["INTEGER", "POINT_FRACTION", "ISO_DATE", "INTEGER_DIGITS", "FRACTION_BYTES"]
    macros = {name: getattr(csv_grammar, name) for name in named} | {"CHUNK": CSV_CHUNK}
    for kind, results in zip(csv_grammar.KINDS, csv_grammar.TRANSITIONS, strict=True):
        macros[f"ON_{kind}"] = sum(result << 4 * state for state, result in enumerate(results))
    scans = ("compose_csv_chunks", "compose_csv_tiles", "count_csv_chunks", "count_csv_tiles")
    return Unit("csv_rows.cu", (*scans, "list_csv_rows", "list_csv_cells", "parse_csv_cells"), macros)


def _scan_units(tuning: Tuning) -> Iterator[Unit]:
    for word_bytes, has_rows in product((8, 4), (False, True)):
        shared, variant = tuning.scan_shared_bytes(word_bytes), (word_bytes, has_rows)
        macros = {"WORD_BYTES": word_bytes, "HAS_ROWS": int(has_rows), "THREADS": tuning.scan_threads(word_bytes)}
        macros |= {"ITEMS": tuning.scan_items(word_bytes), "RESIDENT_BLOCKS": tuning.resident_blocks(6, shared)}
        macros["TILES_AHEAD"] = tuning.multiprocessors  # much more, and they leave the cache unread
        kernels: tuple[str, ...] = ("scan_integer_extreme", "scan_float_extreme", "scan_float_sum")
        if word_bytes == 8:
            kernels += ("scan_integer_sum", "scan_integer_prod")
            yield Unit("scan_wide.cu", ("scan_wide_sum", "scan_wide_prod"), macros, variant, shared)
        yield Unit("scan.cu", kernels, macros, variant, shared)


def _sort_units(tuning: Tuning, size: int, is_float: bool) -> Iterator[Unit]:
    key, variant = {"KEY_BYTES": size, "KEY_IS_FLOAT": int(is_float), "THREADS": tuning.threads}, (size, is_float)
    counting = ("count_digits", "offset_bins", "count_sides") if size == 8 else ("count_digits", "offset_bins")
    yield Unit("histogram.cu", (*counting, "mark_descents"), key, variant)
    selecting = ("count_ranges", "narrow_search", "count_selected", "offset_chunks", "take_selected")
    yield Unit("select.cu", (*selecting, "count_prefixes"), key | {"PREFIX_BINS": 1 << selection.BIN_BITS}, variant)
    splitting = ("sample_codes", "split_tiles", "offset_tiles", "swap_strays")
    yield Unit("partition.cu", splitting, key | {"ITEMS": SPLIT_ITEMS}, variant)
    shared = tuning.block_sort_shared_bytes(size)
    macros = key | {"ITEMS": tuning.block_sort_items(size), "RESIDENT_BLOCKS": tuning.resident_blocks(2, shared)}
    yield Unit("block_sort.cu", ("block_sort",), macros, variant, shared)
    for payload, by_pivot in product((0, 4, 8), (0, 1) if size == 8 else (0,)):
        shared = tuning.pass_shared_bytes(size, payload)
        macros = key | {"PAYLOAD_BYTES": payload, "BY_PIVOT": by_pivot, "ITEMS": tuning.pass_items(size, payload)}
        macros["RESIDENT_BLOCKS"] = tuning.resident_blocks(2, shared)
        yield Unit("radix_pass.cu", ("radix_pass",), macros, (*variant, payload, by_pivot), shared)
    if size == 8:
        macros = key | {"THREADS": REPAIR_THREADS, "ITEMS": REPAIR_ITEMS, "LONGEST_SHORT_RUN": LONGEST_SHORT_RUN}
        yield Unit("repair.cu", ("repair_ties",), macros, variant)
        yield Unit("long_runs.cu", ("list_long_runs", "move_runs"), macros, variant)
