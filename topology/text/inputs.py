"""Reading what users wrote, and the errors that they see.

Every reader of a user's file starts here, so that each accepts the same encodings and words its
errors the same way: the place, the cause, the remedy.
"""

import codecs
import re
import tomllib
from collections.abc import Iterable, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Any

FILE_BYTES_MAX = 2 * 1024 * 1024
SUGGESTED_FROM_MAX = 2000
"""Of names that may be very many. Comparing with more would make an error slow."""
_QUOTED_CHARS_MAX = 60
_LISTED_MAX = 5

# tomllib takes quadratic time over the parts of one dotted key.
_ENDLESS_KEY = re.compile(
    r"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}""", re.M
)

_TOML_REMEDIES = [
    (r"[“”‘’]", 'use straight quotes, as in "20%"'),
    (r"""^\s*\[[^"']*/""", 'quote a name that holds a slash, as in [classes."batch/etl"]'),
    (r"=\s*[\d.]+\s*%", 'quote a percentage, as in "20%"'),
    (r"=\s*\d+,\d+\s*$", "write decimals with a point, as in 2.5"),
    (r"^\s*[\w-]+\s*:", "write key = value"),
]


class RackbankError(Exception):
    """Something that a user can understand and mend. The message is one line."""


class BadInput(RackbankError):
    """A file, flag or argument is wrong, and nothing was changed."""


class Failure(RackbankError):
    """The input was fine, but the operation did not succeed."""


def quoted(value: object) -> str:
    """A user's value, short and printable enough for a one-line message."""
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    if isinstance(value, str):
        text = f'"{text[1:-1]}"'
    return text if len(text) <= _QUOTED_CHARS_MAX else text[:_QUOTED_CHARS_MAX] + "…"


def listed(names: Sequence[str]) -> str:
    """The first few, and a count of the rest."""
    shown = ", ".join(names[:_LISTED_MAX])
    return shown if len(names) <= _LISTED_MAX else f"{shown} and {len(names) - _LISTED_MAX:,} more"


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The remedy for a name that is not among the valid ones."""
    import difflib  # Only errors pay for it.

    names = list(valid)
    if close := difflib.get_close_matches(wrong.lower()[:200], names, n=1, cutoff=0.5):
        return f"did you mean {quoted(close[0])}?"
    return "use one of " + ", ".join(names[:12]) + (", …" if len(names) > 12 else "")


def read_text(path: Path, bytes_max: int = FILE_BYTES_MAX) -> str:
    """The text of a file, whichever way an editor saved it."""
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
            data = _gunzip(file, bytes_max + 1, path) if is_gzip else _read(file, bytes_max + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; check the path and its permissions") from None
    except ValueError:
        raise BadInput(f"{quoted(str(path))} is not a path; take out its null character") from None
    if len(data) > bytes_max:
        raise BadInput(f"{path}: larger than the limit of {bytes_max >> 20}M; shorten it")
    return decode_text(data, str(path))


def _read(file: BufferedIOBase, count: int) -> bytes:
    """A piece at a time, since one large read would first reserve all that it might need."""
    pieces = []
    while count > 0 and (piece := file.read(min(count, 1 << 20))):
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def _gunzip(file: BufferedIOBase, count: int, path: Path) -> bytes:
    import gzip
    import zlib

    try:
        return _read(gzip.GzipFile(fileobj=file), count)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadInput(f"{path}: the gzip data is damaged or cut short; fetch it again") from None


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ends, as plain text with newlines."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Joining files leaves byte order marks inside; pasting from a page, no-break spaces.
            text = text.replace("\ufeff", "").replace("\xa0", " ")
            return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text
    raise BadInput(f"{source}: not a text file; save it as UTF-8")


def parse_toml(text: str, source: str) -> dict[str, Any]:
    too_deep = BadInput(f"{source}: keys or values are nested too deeply; flatten them")
    if _ENDLESS_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{source}: {_explain_toml(str(error), text)}") from None


def _explain_toml(message: str, text: str) -> str:
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", message)
    if place is None:
        return "a number has too many digits; shorten it"
    lines = text.split("\n")
    number = int(place[1]) if place[1] else len(text.rstrip().split("\n"))
    line, cause = lines[number - 1], message[: place.start()][:200]
    remedy = "correct its TOML syntax"
    if "twice" in cause or "overwrite" in cause:
        remedy = "give each table and key once"
    remedy = next((mend for fault, mend in _TOML_REMEDIES if re.search(fault, line[:500])), remedy)
    return f"line {number}: {cause[0].lower()}{cause[1:]} in {quoted(line.strip())}; {remedy}"
