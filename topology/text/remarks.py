"""A reader's errors and warnings, each of which names the file and a place in it."""

import contextlib
from collections.abc import Iterator

from rackbank.topology.text.inputs import BadInput

WARNINGS_MAX = 5
"""Of one kind. The rest are counted."""

Place = int | str
"""A line of the file, or a place already worded."""


class Remarks:
    def __init__(self, source: str) -> None:
        self.source = source
        self._warnings: dict[str, list[tuple[Place, str]]] = {}

    def fault(self, place: Place, text: str) -> BadInput:
        return BadInput(f"{self.source}: {worded(place)}: {text}")

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            raise self.fault(place, str(error)) from None

    def warn(self, kind: str, place: Place, text: str) -> None:
        self._warnings.setdefault(kind, []).append((place, text))

    def warnings(self, *, placed: bool = True) -> list[str]:
        """Unless `placed`, without the file and the line."""
        lead, lines = f"{self.source}: " if placed else "", []
        for kind, each in self._warnings.items():
            for place, text in each[:WARNINGS_MAX]:
                lines.append(f"{lead}{worded(place)}: {text}" if placed else text)
            if len(each) > WARNINGS_MAX:
                lines.append(f"{lead}{len(each) - WARNINGS_MAX:,} more {kind}")
        return lines


def worded(place: Place) -> str:
    return f"line {place}" if isinstance(place, int) else place
