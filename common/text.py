"""Reads users' files as text, detects their format, and reports their errors by line.

Every reader of a user's file starts here, so all accept the same encodings and line ends, limit the
file's size, and word their errors and warnings alike.
"""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from rackbank.common.errors import BadInput, quoted

FILE_BYTES_MAX = 2 * 1024 * 1024
_OTHER_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "cp1252"]
"""Without this list, charset_normalizer can take a short Windows-1252 line for Big5."""

# tomllib takes quadratic time over the parts of one dotted key.
_DEEP_KEY = re.compile(
    r"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}""", re.M
)

_TOML_REMEDIES = [
    (r"[“”‘’]", 'use straight quotes, as in "20%"'),
    (r"""^\s*\[[^"']*/""", 'quote a name that holds a slash, as in [classes."batch/etl"]'),
    (r"=\s*[\d.]+\s*%", 'quote a percentage, as in "20%"'),
    (r"=\s*\d+,\d+\s*$", "write decimals with a point, as in 2.5"),
    (r"^\s*[\w-]+\s*:", "write key = value"),
]

HEAD_CHARS = 1 << 20
"""A file's format is detected from this many characters at its start."""

WARNINGS_MAX = 5
"""How many warnings of one kind are shown. The rest are only counted."""

FilePosition = int | str
"""A line number, or a position that is already in words, such as `items[3]`."""


def read_text(path: Path, bytes_max: int = FILE_BYTES_MAX) -> str:
    """The text of a user's file, in whichever encoding an editor saved it. It may be gzipped."""
    return decode_text(read_bytes(path, bytes_max), str(path))


def read_utf8(path: Path, bytes_max: int) -> str:
    """The text of a file that only rackbank writes. Raises `ValueError` if it isn't UTF-8."""
    return read_bytes(path, bytes_max).decode("utf-8-sig")


def read_bytes(path: Path, bytes_max: int) -> bytes:
    """The bytes of a user's file, which may be gzipped."""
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
    return data


def _read(file: BufferedIOBase, count: int) -> bytes:
    """Reads up to `count` bytes in pieces, since one large read would allocate them all at once."""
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


def decode_text(data: bytes, source: str, *, keeps_spaces: bool = False) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252, with any line ends. `source` names the file."""
    # Valid UTF-8 isn't left to the library, which takes some short files for Windows-1252.
    text = data.decode(errors="ignore")
    if text.encode() != data or "\0" in text:
        from charset_normalizer import from_bytes

        match = from_bytes(data, cp_isolation=_OTHER_ENCODINGS, threshold=1.0).best()
        if match is None or "\0" in (text := str(match)):
            raise BadInput(f"{source}: not a text file; save it as UTF-8")
    # Concatenated files have byte order marks inside, and pasted text has no-break spaces.
    text = text.replace("\ufeff", "").replace("\xa0", "\xa0" if keeps_spaces else " ")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def parse_toml(text: str, source: str) -> dict[str, Any]:
    """Parses TOML. A syntax error becomes `BadInput` with the line and a likely remedy."""
    too_deep = BadInput(f"{source}: keys or values are nested too deeply; flatten them")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{source}: {_explain_toml(str(error), text)}") from None


def _explain_toml(message: str, text: str) -> str:
    position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", message)
    if position is None:
        return "a number has too many digits; shorten it"
    lines = text.split("\n")
    number = int(position[1]) if position[1] else len(text.rstrip().split("\n"))
    line, cause = lines[number - 1], message[: position.start()][:200]
    is_repeated = "twice" in cause or "overwrite" in cause
    general = "give each table and key once" if is_repeated else "correct its TOML syntax"
    remedy = next((fix for sign, fix in _TOML_REMEDIES if re.search(sign, line[:500])), general)
    return f"line {number}: {cause[0].lower()}{cause[1:]} in {quoted(line.strip())}; {remedy}"


def detect_format(
    text: str, patterns: Sequence[re.Pattern[str]]
) -> tuple[re.Pattern[str] | None, int]:
    """The pattern that matches earliest in the text, and the offset of its match.

    This skips any title, comment or shell prompt above the content. In a tie, the first pattern
    listed wins.
    """
    matches = (pattern.search(text, 0, HEAD_CHARS) for pattern in patterns)
    first = min(filter(None, matches), key=lambda match: match.start(), default=None)
    return (first.re, first.start()) if first else (None, 0)


def blank_lines_before(text: str, start: int) -> str:
    """Empties the lines before offset `start`, so that errors still give the right line numbers."""
    return "\n" * text.count("\n", 0, start) + text[start:]


class Diagnostics:
    """Makes the errors, and collects the warnings, of the file that `source` names."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._warnings: dict[str, list[tuple[FilePosition, str]]] = {}

    def error(self, where: FilePosition, text: str) -> BadInput:
        """Returns the error, for the caller to raise."""
        return BadInput(f"{self.source}: {describe_position(where)}: {text}")

    @contextlib.contextmanager
    def at(self, where: FilePosition) -> Iterator[None]:
        """Adds the file and the position to any `BadInput` that is raised in the block."""
        try:
            yield
        except BadInput as error:
            raise self.error(where, str(error)) from None

    def warn(self, kind: str, where: FilePosition, text: str) -> None:
        """`kind` groups similar warnings, and completes the phrase "12 more ..."."""
        self._warnings.setdefault(kind, []).append((where, text))

    def warnings(self, *, with_positions: bool = True) -> list[str]:
        """One line for each warning. Without `with_positions`, the file and line are left out."""
        prefix, lines = f"{self.source}: " if with_positions else "", []
        for kind, entries in self._warnings.items():
            for where, text in entries[:WARNINGS_MAX]:
                lines.append(str(self.error(where, text)) if with_positions else text)
            if len(entries) > WARNINGS_MAX:
                lines.append(f"{prefix}{len(entries) - WARNINGS_MAX:,} more {kind}")
        return lines


def describe_position(where: FilePosition) -> str:
    return f"line {where}" if isinstance(where, int) else where
