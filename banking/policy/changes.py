"""How one policy differs from another, class by class."""

import json
from dataclasses import fields
from typing import Any

from rackbank.banking.policy.tree import Amount, JobRules, Policy, ServiceClass

JOBS = "[jobs]"
"""Stands for that table among the changes. No class can have this name."""


def changes_between(before: Policy, after: Policy) -> list[dict[str, Any]]:
    """For each class that differs: whether it is added, removed or changed, and in which keys."""
    changes = []
    earlier: dict[str, ServiceClass | JobRules] = {**before.classes, JOBS: before.jobs}
    later: dict[str, ServiceClass | JobRules] = {**after.classes, JOBS: after.jobs}
    for name in later | earlier:
        old, new = earlier.get(name), later.get(name)
        if old != new:
            was, now = _stated(old), _stated(new)
            keys = [key for key in now | was if was.get(key) != now.get(key)]
            changes.append(
                {
                    "class": name,
                    "change": "changed" if old and new else "added" if new else "removed",
                    "keys": {key: {"before": was.get(key), "after": now.get(key)} for key in keys},
                }
            )
    return changes


def _stated(table: ServiceClass | JobRules | None) -> dict[str, object]:
    """Its keys, much as a file would give them."""
    stated: dict[str, object] = {}
    for key in [each.name for each in fields(table) if each.name != "name"] if table else ():
        match value := getattr(table, key):
            case None:
                pass
            case Amount(amount, relative):
                stated[key] = f"{amount * 100:.12g}%" if relative else amount
            case float() if key == "node_min":
                stated[key] = f"{value * 100:.12g}%"
            case tuple() if key == "match":
                stated |= {f"match.{kind}": list(patterns) for kind, patterns in value}
            case _:
                stated[key] = list(value) if isinstance(value, tuple) else value
    return stated


def in_words(change: dict[str, Any]) -> str:
    """One entry of `changes_between`."""
    if change["change"] != "changed":
        return f"{change['class']} {change['change']}"
    keys = (f"{key} {shift_in_words(**values)}" for key, values in change["keys"].items())
    return f"{change['class']} {', '.join(keys)}"


def shift_in_words(before: object, after: object) -> str:
    def text(value: object) -> str:
        if value is None:
            return "unset"
        if type(value) is float:
            return f"{value:.12g}"
        return json.dumps(value, ensure_ascii=False).strip('"')

    return text(after) if before is None else f"{text(before)} -> {text(after)}"
