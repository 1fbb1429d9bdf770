"""Which format a body is in, and which one the answer should take."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath

from service.core.errors import Problem, quote
from service.formats.compression import plain_name
from service.formats.registry import FORMATS, MEDIA_TYPES, NPY_MAGIC, FormatName
from service.formats.schema import Schema, type_name

Accepted = tuple[FormatName | tuple[FormatName, ...], ...]  # best first; a wildcard is the formats that it stands for

SNIFF_BYTES = 256
IF_CSV = "If it is CSV, send Content-Type: text/csv."

FORM = "application/x-www-form-urlencoded"  # what `curl -d` sends
_GENERIC = ("", FORM, "text/plain", MEDIA_TYPES["raw"])
_DECLARABLE = [format for format in FORMATS.values() if not format.is_by_option]
_BY_MEDIA_TYPE = {format.media_type: format.name for format in _DECLARABLE}
_BY_EXTENSION = {extension: name for name, format in FORMATS.items() for extension in format.extensions}
_BY_MAGIC = {magic: name for name, format in FORMATS.items() for magic in format.magic}
*_TITLES, _LAST_TITLE = dict.fromkeys(format.title for format in _DECLARABLE)
_SEND_INSTEAD = f"Send {', '.join(_TITLES)}, or {_LAST_TITLE}."
_COMMENTS = re.compile(r"(?:\s*+(?:(?://|#)[^\r\n]*+|/\*(?s:.*?)\*/))++\s*+")
_JSON_START = re.compile(r'\{\s*["}]|\[\s*(?:["{\[]|-?[\d.]+\s*,)')
# As in `[id],v` or a title, `[Report]`.
_BRACKETED_NAME = re.compile(
    r"\s*\[(?!(?:true|false|null|none|nan|inf|infinity)\s*\])[^\W\d][^\[\],\r\n]*\]\s*\S", re.IGNORECASE
)
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # but not ESC, which colours logs
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]+)', re.IGNORECASE)
_WORKBOOK_TYPE = re.compile(r"application/vnd\.(?:ms-excel|.*\.spreadsheet)")
# An .xls, or a zip archive that begins as those of .xlsx and .ods do.
_WORKBOOK = re.compile(
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1|PK\x03\x04.{26}(?:\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetype(?!\.npy))",
    re.DOTALL,
)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def charset(content_type: str) -> str | None:
    found = _CHARSET.search(content_type)
    return found[1] if found else None


def content_type(media: str, charset: str | None) -> str:
    return f"{media}; charset={charset}" if charset else media


def declared_format(media: str, has_dtype: bool) -> FormatName | None:
    """None if only the content can tell."""
    if media in _GENERIC:
        return "raw" if has_dtype else None
    if _WORKBOOK_TYPE.match(media):
        raise _workbook()
    if media not in _BY_MEDIA_TYPE:
        raise Problem("unsupported_format", f"Content-Type {quote(media)} is not supported. {_SEND_INSTEAD}")
    return _BY_MEDIA_TYPE[media]


def format_of_name(path: str) -> FormatName | None:
    return _BY_EXTENSION.get(PurePath(plain_name(path)).suffix.lower())


@lru_cache(maxsize=256)
def raw_headers(schema: Schema) -> Mapping[str, str]:
    """What raw bytes do not say."""
    names = [type_name(column.dtype) for column in schema.columns]
    headers = dict(zip(("sortyard-dtype", "sortyard-value-dtype"), names, strict=False))
    return headers | {"sortyard-shape": ",".join(map(str, schema.shape))}


def check_not_workbook(head: bytes) -> None:
    if _WORKBOOK.match(head):
        raise _workbook()


def _workbook() -> Problem:
    detail = "The data is a workbook or another office file, which cannot be read. Save the sheet as CSV."
    return Problem("unsupported_format", f"{detail} {IF_CSV}")


def format_of_magic(head: bytes) -> FormatName | None:
    return next((format for magic, format in _BY_MAGIC.items() if head.startswith(magic)), None)


def format_of_text(head: bytes) -> FormatName:
    if not head:
        raise Problem("malformed_input", f"The body is empty. {_SEND_INSTEAD}")
    if (text := _as_text(head)) is None:
        cause = ""
        if (control := _CONTROLS.search(head[:SNIFF_BYTES].decode("latin-1"))) and b"\n" in head[: control.start()]:
            name, line = "NUL" if control[0] == "\0" else quote(control[0]), head.count(b"\n", 0, control.start()) + 1
            cause = f": line {line} has the control character {name}"
        detail = f"A body that starts with {quote(head[:16])} is not recognised{cause}. {_SEND_INSTEAD} {IF_CSV}"
        raise Problem("unsupported_format", detail)
    if (comments := _COMMENTS.match(text)) and _JSON_START.match(text, comments.end()):
        raise Problem("malformed_input", f"The body looks like JSON below a comment. Remove the comment. {IF_CSV}")
    return "json" if text.lstrip()[:1] in ("[", "{", "") and not _BRACKETED_NAME.match(text) else "csv"


def lost_line_breaks() -> Problem:
    return Problem(
        "malformed_input",
        "The body is not JSON and has no line breaks. curl -d strips them: use --data-binary, "
        "and write a list as [3,1,2].",
    )


def is_json_table(head: bytes, names_columns: bool) -> bool:
    """An object, or a list of them. An empty list is one if the job names columns."""
    text = _as_text(head) or ""
    return bool(re.match(r"\s*(\[\s*)?\{", text) or (names_columns and re.fullmatch(r"\s*\[\s*\]\s*", text)))


def check_really_raw(head: bytes, media: str) -> None:
    if head.startswith(NPY_MAGIC):
        raise Problem("ambiguous_input", "dtype means raw bytes, but the body is a .npy file. Leave out dtype.")
    text = (_as_text(head) or "").strip() if media == FORM else ""
    if text.startswith("[") and (text.endswith("]") or len(head) >= SNIFF_BYTES):
        raise Problem(
            "ambiguous_input",
            "dtype means raw bytes, but the body looks like a JSON list. "
            "Send Content-Type: application/json, or application/octet-stream if it is raw.",
        )


def _as_text(head: bytes) -> str | None:
    # The head may end inside a character.
    text = head.decode(json.detect_encoding(head), "replace").rstrip("\ufffd").removesuffix("\x1a")
    return None if not text or _CONTROLS.search(text, 0, SNIFF_BYTES) else text


@lru_cache(maxsize=64)
def accepted_formats(accept: str) -> Accepted:
    """Types that we never write are passed over. The most specific range that covers a format can refuse it."""
    weights = {}
    for entry in accept.lower().split(","):
        weight = re.search(r";\s*q=([01](\.\d*)?)", entry)
        weights[media_type(entry)] = float(weight[1]) if weight else 1.0
    covered: dict[str, list[FormatName]] = {}
    for name in FORMATS:
        own = [] if FORMATS[name].is_by_option else [MEDIA_TYPES[name]]
        ranges = *own, MEDIA_TYPES[name].partition("/")[0] + "/*", "*/*"
        if next((weights[media] for media in ranges if media in weights), 1.0):
            for media in ranges:
                covered.setdefault(media, []).append(name)
    asked = [media for media in weights if weights[media] and media in covered]
    asked.sort(key=lambda media: (-weights[media], media.count("*")))
    return tuple(_BY_MEDIA_TYPE.get(media) or tuple(covered[media]) for media in asked or covered.keys() & {"*/*"})


def answer_formats(accepted: Accepted, own: FormatName) -> list[FormatName]:
    """Best first. A wildcard means the data's own format, if it covers that."""
    choices = ((one,) if isinstance(one, str) else (own,) if own in one else one for one in accepted)
    return [name for names in choices for name in names] or [own]
