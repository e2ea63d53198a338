"""Errors and warnings from reading a user's file. Each names the file and a position in it."""

import contextlib
from collections.abc import Iterator

from rackbank.common.errors import BadInput

WARNINGS_MAX = 5
"""How many warnings of one kind are shown. The rest are only counted."""

FilePosition = int | str
"""A line number, or a position that is already in words, such as `items[3]`."""


class Diagnostics:
    """Makes the errors, and collects the warnings, for one file.

    `source` names the file.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self._warnings: dict[str, list[tuple[FilePosition, str]]] = {}

    def error(self, position: FilePosition, text: str) -> BadInput:
        """Returns the error, for the caller to raise."""
        return BadInput(f"{self.source}: {describe_position(position)}: {text}")

    @contextlib.contextmanager
    def at(self, position: FilePosition) -> Iterator[None]:
        """Adds the file and the position to any `BadInput` that is raised in the block."""
        try:
            yield
        except BadInput as error:
            raise self.error(position, str(error)) from None

    def warn(self, kind: str, position: FilePosition, text: str) -> None:
        """`kind` groups similar warnings, and completes the phrase "12 more ..."."""
        self._warnings.setdefault(kind, []).append((position, text))

    def warnings(self, *, with_positions: bool = True) -> list[str]:
        """One line for each warning. Without `with_positions`, the file and line are left out."""
        prefix, lines = f"{self.source}: " if with_positions else "", []
        for kind, entries in self._warnings.items():
            for position, text in entries[:WARNINGS_MAX]:
                lines.append(
                    f"{prefix}{describe_position(position)}: {text}" if with_positions else text
                )
            if len(entries) > WARNINGS_MAX:
                lines.append(f"{prefix}{len(entries) - WARNINGS_MAX:,} more {kind}")
        return lines


def describe_position(position: FilePosition) -> str:
    return f"line {position}" if isinstance(position, int) else position
