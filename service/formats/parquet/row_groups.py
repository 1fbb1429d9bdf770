"""What the footer says of each column chunk, and whether that agrees with itself and with the file.

A footer can have a million chunks, which are too many to decode field by field. One pattern steps over a chunk as
writers usually spell it, and NumPy decodes the numbers of all of them. Any other chunk is first respelled that way.
pyarrow's own view of a chunk is of no use: it ends the process if the chunk's statistics are damaged.
"""

import re
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from service.formats.parquet import footer as pf
from service.formats.parquet import thrift

_DICTIONARY_ENCODINGS, _LENGTHS_ENCODING, _PREFIX_ENCODING = {2, 8}, 6, 7
_CHUNK: thrift.Wanted = {pf.CHUNK_PATH: None, pf.CHUNK_META: {pf.META_ENCODINGS: None, pf.META_SIZES: {}}}
_COUNTS = (pf.META_VALUES, pf.META_PLAIN_BYTES, pf.META_STORED_BYTES, pf.META_DATA_OFFSET)


def _field(*kinds: int) -> str:
    """Its first byte has how far its id is from the last one, and its kind."""
    return "[" + "".join(f"\\x{step:x}{kind:x}" for step in range(1, 16) for kind in kinds) + "]"


def _list(kind: int, item: str, most: int) -> str:
    return "(?:" + "|".join(f"\\x{count:x}{kind:x}(?:{item}){{{count}}}" for count in range(most + 1)) + ")"


@cache
def usual_chunk() -> re.Pattern[bytes]:
    """`numbers` has the codec and `_COUNTS`, each after its field's byte. `data` and `dictionary` are offsets."""
    number = r"[\x80-\xff]{0,8}+[\x00-\x7f]"
    text = "(?:" + "|".join(f"\\x{size:02x}.{{{size}}}" for size in range(65)) + ")"
    integer = _field(5, 6) + number
    statistics = f"(?:{integer}|{_field(8)}{text}|{_field(1, 2)}|{_field(9)}{_list(6, number, 4)})*+\\x00"
    page_counts = _list(12, f"(?:{integer})*+\\x00", 3)
    encodings = _list(5, r"[\x00-\x7f]", 10)
    return re.compile(
        (
            rf"(?:\x26{number}\x1c|\x3c)\x15{number}\x19(?P<encodings>{encodings})\x19\x18{text}"
            rf"(?P<numbers>\x15{number}\x16(?P<values>{number})\x16{number}\x16(?P<stored>{number})"
            rf"\x26(?P<data>{number}))(?:\x26(?P<dictionary>{number})|(?!\x16))"
            rf"(?:{_field(12)}{statistics}|{_field(9)}{page_counts}|{integer})*+\x00(?:{integer})*+\x00"
        ).encode(),
        re.DOTALL,
    )


class RowGroups:
    """Its arrays have a row for each row group and, but for those of rows, a column for each leaf."""

    def __init__(self, data: pa.Buffer, pages_end: int | None = None) -> None:
        """The pages end where the footer starts, unless they lie elsewhere."""
        footer_start = pf.locate(data)
        self._encoded = data[footer_start:-8].to_pybytes()
        self._found: list[tuple[bytes, bytes]] = []
        self._places: list[int] = []  # of the chunks, in the footer
        footer = thrift.decode(self._encoded, {pf.FILE_SCHEMA: {}, pf.FILE_GROUPS: {pf.GROUP_CHUNKS: self._chunk}})
        if pf.FILE_ENCRYPTION in footer:
            raise pf.encrypted()
        self.elements: list[thrift.Struct] = footer[pf.FILE_SCHEMA]
        self.types = [element.get(pf.ELEMENT_TYPE) for element in footer[pf.FILE_SCHEMA]]
        rows = [pf.count(group[pf.GROUP_ROWS]) for group in footer[pf.FILE_GROUPS]]
        self.total_rows = pf.count(sum(rows))
        if footer[pf.FILE_ROWS] not in (self.total_rows, 0):  # some old writers leave it at 0
            raise ValueError(f"its footer claims {footer[pf.FILE_ROWS]:,} rows, and its row groups {self.total_rows:,}")
        widths = {len(group[pf.GROUP_CHUNKS]) for group in footer[pf.FILE_GROUPS]}
        if len(widths) > 1:
            raise ValueError("its row groups have different numbers of columns")
        shape = len(rows), widths.pop() if rows else len(self.types)
        self.rows = np.array(rows, np.int64)
        self.first_rows = np.cumsum(self.rows) - self.rows

        numbers = thrift.integers(b"".join([numbers for _, numbers in self._found]))
        *counts, dictionary = numbers.reshape(*shape, 11).transpose(2, 0, 1)[[1, 3, 5, 7, 9, 10]]
        self.codecs, self.values, self.page_bytes, stored, start = counts  # pages count as decompressed
        start, is_used = np.where(dictionary, np.minimum(dictionary, start), start), self.values != 0
        if (np.minimum(self.values, self.page_bytes) < 0).any() or (np.minimum(start, stored)[is_used] < 0).any():
            raise ValueError("its footer has an impossible size")
        if (start + stored > (pages_end or footer_start))[is_used].any():
            raise ValueError("its footer places a column outside the file")
        if is_used[self.rows == 0].any():
            raise ValueError("its footer claims values in a row group that has no rows")

        known: dict[bytes, int] = {}
        lists = np.array([known.setdefault(found[0], len(known)) for found in self._found], np.intp).reshape(shape)

        def uses(encodings: set[int]) -> NDArray[np.bool_]:
            return np.array([any(byte // 2 in encodings for byte in own[1:]) for own in known], bool)[lists]

        self.in_dictionary = uses(_DICTIONARY_ENCODINGS) | (dictionary != 0)
        self.shares_prefixes = uses({_PREFIX_ENCODING})
        self.has_deltas = uses({_PREFIX_ENCODING, _LENGTHS_ENCODING})  # such text cannot be read as a dictionary
        self._found = []

    def text_bytes(self, group: int, leaf: int) -> int | None:
        """Decoded, if the writer said."""
        chunk, _ = thrift.read_struct(self._encoded, self._places[group * self.values.shape[1] + leaf], _CHUNK)
        sizes = chunk[pf.CHUNK_META].get(pf.META_SIZES)
        return pf.count(sizes[pf.SIZES_TEXT_BYTES]) if sizes and pf.SIZES_TEXT_BYTES in sizes else None

    def values_in(self, group: int, leaf: int, rows: int) -> int:
        """On average."""
        own = int(self.rows[group])
        return int(self.values[group, leaf]) * min(rows, own) // max(1, own)

    def _chunk(self, at: int) -> int:
        self._places.append(at)
        if found := usual_chunk().match(self._encoded, at):
            at = found.end()
        else:
            chunk, at = thrift.read_struct(self._encoded, at, _CHUNK)
            if not (found := usual_chunk().match(_respelled(chunk))):
                raise ValueError("its footer has an impossible size")
        self._found.append((found["encodings"], found["numbers"] + (found["dictionary"] or b"\0")))
        return at


def _respelled(chunk: thrift.Struct) -> bytes:
    if chunk.get(pf.CHUNK_PATH):
        raise ValueError("it is a summary of other files and holds no rows itself")
    meta = chunk[pf.CHUNK_META]
    encodings = {*_DICTIONARY_ENCODINGS, _LENGTHS_ENCODING, _PREFIX_ENCODING}.intersection(meta[pf.META_ENCODINGS])
    numbers = [meta[pf.META_CODEC], *(meta[field] for field in _COUNTS), meta.get(pf.META_DICTIONARY_OFFSET, 0)]
    head = (
        b"\x3c\x15\0\x19" + bytes([len(encodings) << 4 | thrift.I32, *(2 * code for code in encodings)]) + b"\x19\x18\0"
    )
    fields = (
        bytes([byte]) + thrift.encoded_integer(number)
        for byte, number in zip(b"\x15\x16\x16\x16\x26\x26", numbers, strict=True)
    )
    return head + b"".join(fields) + b"\0\0"
