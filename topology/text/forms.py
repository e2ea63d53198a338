"""Finds where a file's content begins, beneath any title, comment or shell's prompt."""

import re
from collections.abc import Sequence

HEAD_CHARS = 1 << 20
"""A file is recognised by this much of it."""


def first_form(text: str, forms: Sequence[re.Pattern[str]]) -> tuple[re.Pattern[str] | None, int]:
    """The form that is found earliest, and where. Of two at one place, the first listed."""
    starts = [(form, at.start()) for form in forms if (at := form.search(text, 0, HEAD_CHARS))]
    return min(starts, key=lambda each: each[1]) if starts else (None, 0)


def blank_above(text: str, start: int) -> str:
    """The lines stay, so that errors give the right numbers."""
    return "\n" * text.count("\n", 0, start) + text[start:]
