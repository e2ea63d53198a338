import contextlib
from collections.abc import Iterator

from rackbank.common.errors import BadInput

WARNINGS_MAX = 5
"""How many warnings of one kind are shown. The rest are only counted."""

FilePosition = int | str
"""A line number, or a position that is already in words, such as `items[3]`."""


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
