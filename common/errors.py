"""The errors that users see, and helpers for wording them.

Every message is one line: where the problem is, its cause, and the remedy. The command line exits
with status 2 for `BadInput` and 1 for `Failure`. Every command imports this module when it starts,
so it must import nothing heavy.
"""

from collections.abc import Iterable, Sequence

SUGGESTION_CANDIDATES_MAX = 2000
"""The most names that a caller should pass to `suggestion`. More would make an error slow."""
_QUOTED_CHARS_MAX = 60


class RackbankError(Exception):
    """An error that a user can understand and fix. Its message is one line."""


class BadInput(RackbankError):
    """A file, flag or argument is wrong, and nothing was changed."""


class Failure(RackbankError):
    """The input was fine, but the operation did not succeed."""


class OperationError(Exception):
    """An operation on a user's files or processes failed. If `is_permanent`, a retry won't help."""

    def __init__(self, text: str, *, is_permanent: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(text)
        self.is_permanent = is_permanent
        self.retry_after_s = retry_after_s
        """The pause that a server asked for."""


def quoted(value: object) -> str:
    """A user's value, short and printable enough for a one-line message."""
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    if isinstance(value, str):
        text = f'"{text[1:-1]}"'
    return text if len(text) <= _QUOTED_CHARS_MAX else text[:_QUOTED_CHARS_MAX] + "…"


def listed(names: Sequence[str], shown_max: int = 5) -> str:
    """The first few names, joined by commas, and a count of the rest."""
    shown = ", ".join(names[:shown_max])
    return shown if len(names) <= shown_max else f"{shown} and {len(names) - shown_max:,} more"


def closest(wrong: str, valid: Iterable[str], cutoff: float) -> list[str]:
    """The valid name that is most like a wrong one, if its similarity reaches `cutoff`."""
    import difflib  # Imported here, since only errors need it.

    return difflib.get_close_matches(wrong, valid, n=1, cutoff=cutoff)


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """The remedy for an unknown name: the closest valid name, or else a list of valid names."""
    names = list(valid)
    if close := closest(wrong.lower()[:200], names, cutoff=0.5):
        return f"did you mean {quoted(close[0])}?"
    return "use one of " + ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
