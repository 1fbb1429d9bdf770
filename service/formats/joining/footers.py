"""Gives Parquet files that lie side by side one footer, so that their row groups are read as those of one file."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from service.formats.arrow.checks import reading
from service.formats.arrow.pandas_types import with_range_index
from service.formats.helper_budget import HelperBudget
from service.formats.joining.parts import Parts, in_part
from service.formats.parquet import footer as pf
from service.formats.parquet import thrift
from service.formats.parquet.row_groups import usual_chunk

_FILE_METADATA = 5
_FOOTER_GROWTH, _FOOTER_KEPT = 64, 4
_PLACING = ("stored", "data", "dictionary")  # groups of `usual_chunk`


class _File(NamedTuple):
    footer: thrift.Struct
    groups: list[bytes]  # placed in the whole data
    rows: int
    schema: pa.Schema


class Run(NamedTuple):
    """Parts that follow one another, and have one schema."""

    path: str  # of the first
    footer: pa.Buffer  # a file with no pages


def joined_footers(parts: Parts, data: pa.Buffer, memory: HelperBudget) -> tuple[list[Run], list[int]]:
    """With each part's rows. Parts that have none are left out, whatever their types, unless there is no other."""
    runs: list[tuple[str, list[_File]]] = []
    counts, empty = [], None
    for path, file in zip(parts.paths, _files(parts, data, memory), strict=True):
        counts.append(file.rows)
        if not file.rows:
            empty = empty or (path, [file._replace(groups=[])])
        elif runs and _are_alike(runs[-1][1][0], file):
            runs[-1][1].append(file._replace(footer=runs[-1][1][0].footer, schema=runs[-1][1][0].schema))
        else:
            runs.append((path, [file]))
    return [Run(path, _joined(files)) for path, files in runs or filter(None, [empty])], counts


def _are_alike(one: _File, other: _File) -> bool:
    if any(with_range_index(file.schema, file.rows)[1] for file in (one, other)):
        return False  # each has its own in its footer
    return bool(one.footer[pf.FILE_SCHEMA] == other.footer[pf.FILE_SCHEMA] and one.schema == other.schema)


def _joined(files: list[_File]) -> pa.Buffer:
    groups = thrift.structs(group for file in files for group in file.groups)
    changes = {pf.FILE_GROUPS: groups, pf.FILE_ROWS: sum(file.rows for file in files)}
    return pa.py_buffer(pf.MAGIC + pf.encode(thrift.changed(files[0].footer, changes)))


def _files(parts: Parts, data: pa.Buffer, memory: HelperBudget) -> Iterator[_File]:
    declared = schema = None
    for path, (start, stop) in zip(parts.paths, parts.spans, strict=True):
        with in_part(path), reading("The Parquet file"):
            file = data[start:stop]
            pages_end = pf.locate(file)
            memory.keep(_FOOTER_KEPT * (file.size - pages_end))
            with memory.using(_FOOTER_GROWTH * (file.size - pages_end)):
                footer, groups = _moved(file[pages_end:-8].to_pybytes(), start, pages_end)
                if (own := (footer[pf.FILE_SCHEMA], footer.get(_FILE_METADATA))) != declared:
                    declared, schema = own, pf.open_reader(file).schema_arrow
                groups = groups[slice(*parts.row_groups or (None,))]
                found = _File(footer, list(map(thrift.encode, groups)), _rows(groups), schema)
        yield found


def _rows(groups: list[thrift.Struct]) -> int:
    return pf.count(sum(pf.count(group[pf.GROUP_ROWS]) for group in groups))


def _moved(encoded: bytes, by: int, pages_end: int) -> tuple[thrift.Struct, list[thrift.Struct]]:
    """A footer, and its row groups with their pages so much further on."""
    chunks: list[bytes] = []

    def check(has_values: bool, stored_bytes: int, data: int, dictionary: int) -> None:
        # Or else damage to one part would read as another's rows.
        if has_values and not 0 <= min(dictionary or data, data) <= pages_end - stored_bytes:
            raise ValueError("its footer places a column outside the file")

    def usual(found: re.Match[bytes]) -> bytes:
        """Only its offsets are written anew."""
        stored, data, dictionary = map(thrift.decoded_integer, (found[name] or b"\0" for name in _PLACING))
        check(found["values"] != b"\0", stored, data, dictionary)
        offsets, stop = thrift.encoded_integer(data + by), found.end("dictionary" if dictionary else "data")
        if dictionary:
            offsets += encoded[found.end("data") : found.start("dictionary")] + thrift.encoded_integer(dictionary + by)
        return encoded[found.start() : found.start("data")] + offsets + encoded[stop : found.end()]

    def chunk(at: int) -> int:
        if found := usual_chunk().match(encoded, at):
            chunks.append(usual(found))
            return found.end()
        whole, end = thrift.read_struct(encoded, at, {pf.CHUNK_META: {}})
        meta = whole[pf.CHUNK_META]
        dictionary = meta.get(pf.META_DICTIONARY_OFFSET, 0)
        check(meta[pf.META_VALUES] != 0, meta[pf.META_STORED_BYTES], meta[pf.META_DATA_OFFSET], dictionary)
        meta[pf.META_DATA_OFFSET] += by
        if dictionary:
            meta[pf.META_DICTIONARY_OFFSET] += by
        chunks.append(thrift.encode(whole))
        return end

    footer = thrift.decode(encoded, {pf.FILE_GROUPS: {pf.GROUP_CHUNKS: chunk}})
    if pf.FILE_ENCRYPTION in footer:
        raise pf.encrypted()
    groups, moved = footer.pop(pf.FILE_GROUPS), iter(chunks)
    if footer[pf.FILE_ROWS] not in (_rows(groups), 0):
        raise ValueError(f"its footer claims {footer[pf.FILE_ROWS]:,} rows, and its row groups {_rows(groups):,}")
    for group in groups:
        group[pf.GROUP_CHUNKS] = thrift.structs(next(moved) for _ in group[pf.GROUP_CHUNKS])
        group.pop(pf.GROUP_ORDINAL, None)
    return footer, groups
