"""Reads and writes rackbank's own JSON files. Each starts with the version of its format."""

import contextlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from rackbank.agents.folders import write_file
from rackbank.common.errors import BadInput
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
    text = json.dumps({"format": FORMAT, **content}, indent=None if compact else 2)
    write_file(path, text + "\n", mode)


def load(path: Path, kind: type[Content]) -> Content:
    damaged = CorruptFile(f"{path}: damaged; restore it from a copy")
    try:
        data = json.loads(read_utf8(path, _BYTES_MAX))
    except (ValueError, RecursionError):
        raise damaged from None
    except BadInput as error:
        is_refused = isinstance(error.__context__, PermissionError | FileNotFoundError)
        raise (error if is_refused else damaged) from None
    check_format(data.get("format") if isinstance(data, dict) else None, path)
    try:
        content: Content = _adapter(cast(type, kind)).validate_python(data)
    except ValueError:
        raise damaged from None
    return content


def set_aside(path: Path) -> None:
    """Renames a damaged file to `*.damaged`, where it is ignored but can be inspected."""
    from rackbank.agents.logs import log  # Commands that only read need no logger.

    log.warning("file_set_aside", path=str(path))
    with contextlib.suppress(OSError):  # The caller ignores the file even if this fails.
        path.replace(path.with_suffix(".damaged"))


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
