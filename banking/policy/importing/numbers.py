"""Numbers as the schedulers' files spell them, and as bounds of a class."""

import re

from rackbank.banking.policy.file import CPUS_MAX
from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import BadInput, quoted

NUMBER_MAX = 1e19
"""Above Java's largest long, which YARN's files use for "no limit"."""
NUMBER = r"\+?(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?+"


def number(text: str, setting: str) -> float:
    """Parses a number. `setting` names it in the error."""
    # Java reads 2.0f and 2d as numbers too.
    match = re.fullmatch(rf"({NUMBER})[fFdD]?", text.strip())
    if not match or float(match[1]) > NUMBER_MAX:
        raise BadInput(
            f"{setting} {quoted(text.strip())} won't do; write a number from 0 to "
            f"{NUMBER_MAX:g}, such as 2 or 2.5"
        )
    return float(match[1])


def set_bounds(
    draft: Draft, low: Amount | None, high: Amount | None, diagnostics: ImportRemarks
) -> None:
    """Sets a class's `min` and `max`, leaving out any that could have no effect."""
    if high and high.value >= (1 if high.relative else CPUS_MAX):
        high = None
    if low and high and low.relative == high.relative and low.value > high.value:
        diagnostics.warn(
            "minima above their maxima",
            draft.place,
            f"the minimum of {quoted(draft.origin)}, {low}, is lowered to its maximum, {high}",
        )
        low = high
    draft.min = Amount(min(low.value, CPUS_MAX), low.relative) if low and low.value else None
    draft.max = high
