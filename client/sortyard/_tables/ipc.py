"""pyarrow Tables to bytes and back, without copying their columns."""

import pyarrow as pa

_SMALL = 1 << 16  # copying less than this is cheaper than a system call to send it


class _Pieces:
    """A file that keeps what it is given. pyarrow hands it the table's own buffers."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[bytearray | memoryview] = []

    def write(self, piece: bytes | pa.Buffer) -> None:
        if len(piece) >= _SMALL:
            self.pieces.append(memoryview(piece).cast("B"))
        elif self.pieces and isinstance(last := self.pieces[-1], bytearray):
            last += piece
        else:
            self.pieces.append(bytearray(piece))


def write(table: pa.Table) -> list[memoryview]:
    sink = _Pieces()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_table(table)
    return [memoryview(piece) for piece in sink.pieces]


def read(body: memoryview, format: str) -> pa.Table:
    buffer = pa.py_buffer(body)
    if format == "parquet":
        from pyarrow import parquet

        return parquet.ParquetFile(pa.BufferReader(buffer)).read()
    return (pa.ipc.open_file if format == "arrow" else pa.ipc.open_stream)(buffer).read_all()
