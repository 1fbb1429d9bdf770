"""The formats' names, media types and extensions. A test holds them equal to the server's."""

from pathlib import PurePath

MEDIA_TYPES = {
    "json": "application/json",
    "jsonl": "application/x-ndjson",
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "arrow": "application/vnd.apache.arrow.file",
    "arrows": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
    "npy": "application/x-npy",
    "npz": "application/x-npz",
    "raw": "application/octet-stream",
}
BY_MEDIA_TYPE = {media_type: name for name, media_type in MEDIA_TYPES.items()}
BY_EXTENSION = {f".{name}": name for name in MEDIA_TYPES} | {".bin": "raw", ".ndjson": "jsonl", ".feather": "arrow"}
BY_MAGIC = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PK\x05\x06": "npz",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrows",
    b"PAR1\x15": "parquet",
}

TEXT = ("json", "jsonl", "csv", "tsv")
COLUMNAR = ("arrow", "arrows", "parquet")
TABLES_ONLY = ("jsonl", "csv", "tsv", *COLUMNAR)


def of_name(path: str) -> str | None:
    return BY_EXTENSION.get(PurePath(path).suffix.lower())


def of_content(head: bytes) -> str | None:
    """None for text and raw bytes."""
    return next((name for magic, name in BY_MAGIC.items() if head.startswith(magic)), None)
