"""Keeps a table's columns in regions, in a few large chunks of types that can be reordered."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpu.memory.units import GIB, KIB, MIB, round_up
from service.errors import Problem, quote
from service.tables import layouts
from service.tables.context import Context
from service.tables.dictionaries import indices_of, share_a_dictionary, unified, with_dictionary
from service.tables.regions import Region

# Gathering rows costs a call for each chunk.
_FEW_CHUNKS = 64
# A smaller table stays where it was decoded.
_WORTH_A_REGION = 256 * KIB
_ALIGNMENT = 64


class Store:
    def __init__(self, context: Context, data: pa.Buffer) -> None:
        self._context = context
        self._data = range(data.address, data.address + data.size + 1)
        self._slab: Region | None = None
        self._used = 0
        self._dictionaries: set[int] = set()  # the addresses of their buffers

    def load(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], size: int) -> list[pa.ChunkedArray]:
        """`size` is about what the batches will take. Those that are views of the data stay as they are."""
        plain = pa.schema([field.with_type(layouts.takeable(field.type)) for field in schema])
        if plain != schema:
            batches = (part for batch in batches for part in self._takeable(batch, plain))
        kept = self._keep(plain, batches, size, copies_views=False)
        return [self.with_one_dictionary(column) for column in kept]

    def in_few_chunks(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.num_chunks <= 2 * _FEW_CHUNKS:
            return column
        return self.joined(column.chunks, column.type, column.nbytes)

    def joined(self, arrays: Iterable[pa.Array], type: pa.DataType, size: int) -> pa.ChunkedArray:
        schema = pa.schema([("", type)])
        return self._keep(schema, (pa.record_batch([array], schema) for array in arrays), size, copies_views=True)[0]

    def _keep(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], size: int, copies_views: bool
    ) -> list[pa.ChunkedArray]:
        heap = self._context.heap
        chunk_bytes = min(max(size // _FEW_CHUNKS, MIB), heap.budget // 64, GIB)
        groups = self._grouped(batches, chunk_bytes, copies_views)
        placed = (self._with_room(group, size, copies_views) for group in groups)
        kept = list(heap.map(_parked, placed, 2 * min(chunk_bytes, size)))
        self._close_slab()
        return [pa.chunked_array([chunks[at] for chunks in kept], field.type) for at, field in enumerate(schema)]

    def _grouped(
        self, batches: Iterable[pa.RecordBatch], chunk_bytes: int, copies_views: bool
    ) -> Iterator[list[pa.RecordBatch]]:
        group: list[pa.RecordBatch] = []
        size = 0
        for batch in filter(len, batches):
            own = sum(indices_of(column).nbytes for column in batch.columns)
            stands_alone = own >= chunk_bytes or (own >= _WORTH_A_REGION and not copies_views and self._is_view(batch))
            if group and (stands_alone or size + own > chunk_bytes or not _same_dictionaries(group[0], batch)):
                yield group
                group, size = [], 0
            group.append(batch)
            size += chunk_bytes if stands_alone else own
        if group:
            yield group

    def _with_room(
        self, group: list[pa.RecordBatch], size: int, copies_views: bool
    ) -> tuple[list[pa.RecordBatch], pa.Buffer | None]:
        if len(group) == 1 and not copies_views and self._is_view(group[0]):
            return group, None
        for column in group[0].columns:
            if pa.types.is_dictionary(column.type) and not copies_views:
                self._charge_dictionary(column.dictionary)
        # Joined, the batches take no more than apart, but for one bit a row of validity that some may have lacked.
        stripped = [pa.record_batch(list(map(indices_of, b.columns)), b.schema.names) for b in group]
        needed = sum(map(_serialized_bytes, stripped))
        if len(group) > 1:
            needed += sum(column.nbytes for batch in stripped for column in batch.columns) // 8
        if size < _WORTH_A_REGION and needed < _WORTH_A_REGION:
            self._context.heap.keep(needed)
            return group, None
        needed = round_up(needed, _ALIGNMENT)
        if self._slab is None or self._used + needed > self._slab.data.size:
            wanted = max(needed, size // 4)
            self._close_slab()
            self._slab = self._context.regions.reserve(wanted)
        self._used += needed
        return group, pa.py_buffer(self._slab.data[self._used - needed : self._used])

    def _close_slab(self) -> None:
        if self._slab is not None:
            self._context.regions.shrink(self._slab, self._used)
        self._slab, self._used = None, 0

    def _is_view(self, batch: pa.RecordBatch) -> bool:
        buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
        return all(buffer.address in self._data for buffer in buffers if buffer.size)

    def _charge_dictionary(self, dictionary: pa.Array) -> None:
        buffers = {buffer.address: buffer.size for buffer in dictionary.buffers() if buffer}
        self._context.heap.keep(sum(size for address, size in buffers.items() if address not in self._dictionaries))
        self._dictionaries.update(buffers)

    def _takeable(self, batch: pa.RecordBatch, plain: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Views and runs can expand without bound, so each part is measured first."""
        context = self._context
        for start in range(0, len(batch), context.part_rows):
            part = batch.slice(start, context.part_rows)
            size = sum(int(np.broadcast_to(layouts.row_bytes(column), len(part)).sum()) for column in part.columns)
            with context.heap.using(2 * size):
                yield pa.record_batch(list(map(_made_takeable, part.columns, plain)), plain)

    def with_one_dictionary(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if not pa.types.is_dictionary(column.type):
            return column
        if all(share_a_dictionary(column.chunk(0), chunk) for chunk in column.chunks):
            return column
        self._context.heap.keep(4 * column.nbytes)
        return unified(column)


def _made_takeable(column: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return layouts.converted(column, field.type)
    except pa.ArrowNotImplementedError:
        detail = f"The rows of {quote(field.name)}, a {column.type}, cannot be reordered. Leave it out with columns."
        raise Problem("unsupported_type", detail) from None


def _same_dictionaries(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    return all(map(share_a_dictionary, first.columns, second.columns))


def _write(batch: pa.RecordBatch, stream: pa.NativeFile) -> None:
    with pa.ipc.new_stream(stream, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)


def _serialized_bytes(batch: pa.RecordBatch) -> int:
    _write(batch, counter := pa.MockOutputStream())
    return int(counter.size())


def _parked(work: tuple[list[pa.RecordBatch], pa.Buffer | None]) -> list[pa.Array]:
    """A group's columns as single arrays, in the room if there is one."""
    group, room = work
    parts = zip(*(map(indices_of, batch.columns) for batch in group), strict=True)
    columns = [arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays) for arrays in parts]
    if room is not None:
        _write(pa.record_batch(columns, group[0].schema.names), pa.FixedSizeBufferWriter(room))
        columns = pa.ipc.open_stream(room).read_next_batch().columns
    return list(map(with_dictionary, columns, group[0].columns))
