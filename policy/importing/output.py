"""Turns an imported tree into a policy file: names the classes, matches users, writes TOML."""

import itertools
import textwrap
from decimal import Decimal

import tomlkit
from tomlkit.items import Array, Item, Trivia

from rackbank.common.errors import listed, quoted
from rackbank.policy.classes import CpuAmount
from rackbank.policy.file import is_name_part
from rackbank.policy.importing.draft import DraftBuilder, DraftClass

_SUPERUSER = "root", "0"
"""Root is never matched: whoever logs in to repair a node must not be held to a class's share."""

_WIDTH = 100


def name_classes(
    parent: DraftClass, builder: DraftBuilder, prefix: str = ""
) -> dict[str, DraftClass]:
    """Names the classes beneath `parent`, depth first, replacing each invalid name."""
    # Valid names are reserved first, so that none is lost to a sibling that is renamed.
    kept = {
        each.name for each in parent.children if not each.is_synthetic and is_name_part(each.name)
    }
    taken, classes = set(kept), {}
    for draft in parent.children:
        part = draft.name
        if draft.is_synthetic or part not in kept:
            taken.add(part := _unused_name(_valid_name(part), taken))
        builder.check_length(draft.where, name := prefix + part)
        if part != draft.name and not draft.is_synthetic:
            message = f"{quoted(draft.origin)} is renamed {quoted(name)}, to be a valid class name"
            builder.warn("classes are renamed", draft.where, message)
        classes[name] = draft
        classes |= name_classes(draft, builder, f"{name}/")
    return classes


def _valid_name(name: str) -> str:
    part = "".join(each if is_name_part(f"_{each}") else "_" for each in name)
    return part if is_name_part(part) else f"_{part}"


def _unused_name(part: str, taken: set[str]) -> str:
    numbered = (f"{part}-{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([part], numbered) if each not in taken)


def matched_users(classes: dict[str, DraftClass], builder: DraftBuilder) -> dict[str, list[str]]:
    """The users for each leaf's `match`. A user goes in one class at most, to avoid conflicts."""
    leaves_of: dict[str, list[str]] = {}
    for name, draft in classes.items():
        for user in () if draft.children else draft.own_users:
            if user not in _SUPERUSER:
                leaves_of.setdefault(user, []).append(name)
    if not leaves_of:
        message = "no class has users of its own, so none is matched"
        builder.warn("users are not matched", "--match-users", message)
    matched: dict[str, list[str]] = {}
    for user, leaves in leaves_of.items():
        chosen = [name for name in leaves if classes[name].own_users[user]] or leaves
        if {*user} & {*"*?["}:
            cause = "a match would take the name for a glob"
        elif len(chosen) > 1:
            cause = f"they are in {listed(chosen)}; add them to the match of one"
        else:
            matched.setdefault(chosen[0], []).append(user)
            continue
        where = classes[chosen[0]].where
        builder.warn("users are not matched", where, f"{quoted(user)} is not matched, as {cause}")
    return matched


def policy_text(
    title: str, classes: dict[str, DraftClass], matched: dict[str, list[str]], builder: DraftBuilder
) -> str:
    """The policy as TOML, laid out for editing, with the warnings in a comment at the top."""
    lines = _comment(f"Imported from {builder.source} ({title}).")
    if warnings := builder.warnings(with_positions=False):
        lines += ["#", "# Where this differs from the source:"]
        for warning in warnings:
            lines += _comment(warning, "# - ", "#   ")
    for name, draft in classes.items():
        lines.append("")
        if draft.is_synthetic:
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


def _class_keys(draft: DraftClass, users_to_match: list[str] | None) -> dict[str, Item]:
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


def _amount(amount: CpuAmount) -> Item:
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
