"""Finds where a file's content begins, beneath any title, comment or shell's prompt."""

import re
from collections.abc import Sequence

HEAD_CHARS = 1 << 20
"""A file's format is detected from this many characters at its start."""


def first_form(
    text: str, patterns: Sequence[re.Pattern[str]]
) -> tuple[re.Pattern[str] | None, int]:
    """The pattern that matches earliest in the text, and the offset of its match.

    This skips any title, comment or shell prompt above the content. In a tie, the first pattern
    listed wins.
    """
    starts = [
        (pattern, match.start())
        for pattern in patterns
        if (match := pattern.search(text, 0, HEAD_CHARS))
    ]
    return min(starts, key=lambda each: each[1]) if starts else (None, 0)


def blank_above(text: str, start: int) -> str:
    """Empties the lines before offset `start`, so that errors still give the right line numbers."""
    return "\n" * text.count("\n", 0, start) + text[start:]
