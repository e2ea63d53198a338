"""Writes imported classes as a policy file that a person will want to keep and edit."""

import textwrap
from decimal import Decimal

import tomlkit
from tomlkit.items import Array, Item, Trivia

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import quoted

_WIDTH = 100


def policy_text(
    title: str, classes: dict[str, Draft], matched: dict[str, list[str]], diagnostics: ImportRemarks
) -> str:
    """The policy as TOML, laid out for editing, with the warnings in a comment at the top."""
    lines = _comment(f"Imported from {diagnostics.source} ({title}).")
    if warnings := diagnostics.warnings(with_positions=False):
        lines += ["#", "# Where this differs from the source:"]
        for warning in warnings:
            lines += _comment(warning, "# - ", "#   ")
    for name, draft in classes.items():
        lines.append("")
        if draft.is_added:
            lines += _comment(f"The users of {quoted(draft.origin)} itself.")
        elif name.rpartition("/")[2] != draft.name:
            lines += _comment(f"Renamed from {quoted(draft.origin)}.")
        lines.append(tomlkit.dumps({"classes": {name: _class_keys(draft, matched.get(name))}})[:-1])
    return "\n".join(lines) + "\n"


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    """Wraps text as a comment, escaping line breaks so that a file name can't end the comment."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _class_keys(draft: Draft, users_to_match: list[str] | None) -> dict[str, Item]:
    keys = {"share": _number(draft.share)}
    for key, amount in (("min", draft.min), ("max", draft.max)):
        if amount:
            keys[key] = _amount(amount)
    for key, names in (("users", draft.users), ("groups", draft.groups)):
        if names is not None:
            keys[key] = _array(names)
    if users_to_match:
        match = tomlkit.inline_table()
        match.add(tomlkit.ws(" ")).add("users", _array(users_to_match)).add(tomlkit.ws(" "))
        keys["match"] = match
    return keys


def _number(value: float) -> Item:
    return tomlkit.value(f"{value:.12g}")


def _amount(amount: Amount) -> Item:
    if not amount.relative:
        return _number(amount.value)
    # A percentage may have no exponent.
    return tomlkit.string(f"{Decimal(f'{amount.value * 100:.12g}'):f}%")


def _array(names: list[str]) -> Item:
    """On one line if it fits, and otherwise with as many names on each line as fit."""
    strings = [tomlkit.string(name) for name in names]
    widths = [len(each.as_string()) + len(", ") for each in strings]
    if sum(widths) - len(", ") <= _WIDTH - len("match = { users = [] }"):
        return tomlkit.item(strings)
    # Built in one go, because `Array.add_line` takes quadratic time.
    items: list[Item] = []
    column = _WIDTH
    for string, width in zip(strings, widths, strict=True):
        gap, column = ("\n    ", 3) if column + width > _WIDTH else (" ", column)
        items += [tomlkit.ws(gap), string, tomlkit.ws(",")]
        column += width
    return Array([*items, tomlkit.ws("\n")], Trivia())
