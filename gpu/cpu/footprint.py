"""An upper bound on what NumPy allocates for a task."""

from gpu.tasks import RowTask, Sort, Task, width

# All but the sort itself is done this many items at a time, which keeps temporaries small.
CHUNK = 1 << 15
_TEMPORARY_BYTES_PER_ITEM = 192
_FIXED_BYTES = 1 << 16


def sorts_in_place(task: Sort) -> bool:
    """Numbers alone are sorted where the answer goes, with no positions."""
    [dtype, *others], key = task.columns, task.keys[0]
    is_plain = not (others or task.indices or key.by_magnitude or key.bits) and task.rows == 1 and task.limit is None
    # NumPy's fast sorts need native items, and its float16 one has mishandled NaN.
    return is_plain and dtype[0] != ">" and dtype[1] in "iuf" and dtype[1:] != "f2"


def of_chunks(task: Task) -> int:
    """For a task that holds nothing but a chunk of each of its slots."""
    slots = task.reads + task.writes
    longest, widest = max(slot.length for slot in slots), max(width(slot.dtype) for slot in slots)
    return _FIXED_BYTES + min(longest, CHUNK) * (_TEMPORARY_BYTES_PER_ITEM + 3 * widest)


def of_rows(task: RowTask) -> int:
    widest = max(map(width, task.columns))
    chunks = _FIXED_BYTES + min(max(task.count, task.rows), CHUNK) * (_TEMPORARY_BYTES_PER_ITEM + widest)
    chunks += task.assembled * sum(task.column_sizes)
    if task.window:
        chunks += task.full_count * sum(map(width, task.results))
    return chunks


def of_sort(task: Sort) -> int:
    if sorts_in_place(task):
        return of_rows(task)
    codes = max(width(task.type_of(key)) for key in task.keys)
    # The positions and the sort's own buffer; with several keys, the order so far too.
    positions = 16 if len(task.keys) == 1 else 24
    return of_rows(task) + task.row_length * (codes + positions)
