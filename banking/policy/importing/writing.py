"""Writes imported classes as a policy file that a person will want to keep and edit."""

import json
import re
import textwrap
from decimal import Decimal

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import quoted

_WIDTH = 100


def policy_text(
    title: str, classes: dict[str, Draft], matched: dict[str, list[str]], remarks: ImportRemarks
) -> str:
    lines = _comment(f"Imported from {remarks.source} ({title}).")
    if warnings := remarks.warnings(placed=False):
        lines += ["#", "# Where this differs from the source:"]
        for warning in warnings:
            lines += _comment(warning, "# - ", "#   ")
    for name, draft in classes.items():
        lines.append("")
        if draft.is_added:
            lines += _comment(f"The users of {quoted(draft.origin)} itself.")
        elif name.rpartition("/")[2] != draft.name:
            lines += _comment(f"Renamed from {quoted(draft.origin)}.")
        lines.append(f"[classes.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _text(name)}]")
        lines.append(f"share = {draft.share:.12g}")
        for key, amount in (("min", draft.min), ("max", draft.max)):
            lines += [f"{key} = {_amount(amount)}"] if amount else []
        for key, names in (("users", draft.users), ("groups", draft.groups)):
            lines += [] if names is None else [f"{key} = {_list(names)}"]
        if name in matched:
            lines.append(f"match = {{ users = {_list(matched[name])} }}")
    return "\n".join(lines) + "\n"


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    """A line break in a file's name must not end the comment."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _amount(amount: Amount) -> str:
    if not amount.relative:
        return f"{amount.value:.12g}"
    # A percentage may have no exponent.
    return f'"{Decimal(f"{amount.value * 100:.12g}"):f}%"'


def _text(printable: str) -> str:
    """JSON and TOML quote printable text alike."""
    return json.dumps(printable, ensure_ascii=False)


def _list(names: list[str]) -> str:
    items = [_text(name) for name in names]
    if len(joined := ", ".join(items)) <= _WIDTH - len("match = { users = [] }"):
        return f"[{joined}]"
    rows = ["   "]
    for item in items:
        if len(rows[-1]) + len(item) + 2 > _WIDTH and rows[-1].strip():
            rows.append("   ")
        rows[-1] += f" {item},"
    return "\n".join(["[", *rows, "]"])
