"""Reads and writes rackbank's own JSON files. Each starts with the version of its format."""

import contextlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from rackbank.agents.folders import is_present, write_file
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_utf8

FORMAT = 1
_BYTES_MAX = 256 * 1024 * 1024

Content = TypeVar("Content")


class CorruptFile(BadInput):
    """A stored file is damaged, and doesn't hold what it should."""


def check_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise BadInput(f"{path}: format {found} is from a later release; upgrade rackbank here")


def save(
    path: Path, content: Mapping[str, object], mode: int = 0o644, *, compact: bool = False
) -> None:
    """`content` may hold dataclasses. Other threads can run as each of those is converted."""
    text = json.dumps({"format": FORMAT, **content}, indent=None if compact else 2, default=as_dict)
    write_file(path, text + "\n", mode)


def load(path: Path, kind: type[Content]) -> Content:
    damaged = CorruptFile(f"{path}: damaged; restore it from a copy")
    try:
        data = json.loads(read_utf8(path, _BYTES_MAX))
    except (ValueError, RecursionError):
        raise damaged from None
    except BadInput as error:
        if isinstance(cause := error.__context__, PermissionError | FileNotFoundError):
            raise
        raise_unless_damage(path, cause)
        raise damaged from None
    check_format(data.get("format") if isinstance(data, dict) else None, path)
    try:
        content: Content = _adapter(cast(type, kind)).validate_python(data)
    except ValueError:
        raise damaged from None
    return content


def raise_unless_damage(path: Path, error: BaseException | None) -> None:
    """Raises `Failure` for an error that may pass, such as EMFILE or EIO. The file may be sound."""
    layout_errors = FileNotFoundError | IsADirectoryError | NotADirectoryError
    # An error without an errno is about the content, as from gzip.
    if isinstance(error, OSError) and error.errno and not isinstance(error, layout_errors):
        remedy = "try again, or if the file stays unreadable, move it away"
        raise Failure(f"{error.filename or path}: {error.strerror}; {remedy}") from None


def load_or_set_aside(path: Path, kind: type[Content]) -> Content | None:
    """None if the file is missing or damaged."""
    try:
        return load(path, kind) if is_present(path) else None
    except CorruptFile:
        set_aside(path)
        return None


def set_aside(path: Path) -> None:
    """Renames a damaged file to `*.damaged`, where it is ignored but can be inspected."""
    from rackbank.agents.logs import log  # Commands that only read need no logger.

    log.warning("file_set_aside", path=str(path))
    with contextlib.suppress(OSError):  # The caller ignores the file even if this fails.
        path.replace(path.with_suffix(".damaged"))


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
