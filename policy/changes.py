"""Changes to a policy: comparing two policies, and editing one class in a policy's text."""

import json
from dataclasses import fields
from typing import Any

from rackbank.policy.classes import CpuAmount, JobRules, Policy, ServiceClass

JOBS = "[jobs]"
"""The name under which changes to the `[jobs]` table are listed. No class can have this name."""


def changes_between(before: Policy, after: Policy) -> list[dict[str, Any]]:
    """For each class that differs: whether it is added, removed or changed, and in which keys."""
    changes = []
    earlier: dict[str, ServiceClass | JobRules] = {**before.classes, JOBS: before.jobs}
    later: dict[str, ServiceClass | JobRules] = {**after.classes, JOBS: after.jobs}
    for name in later | earlier:
        old, new = earlier.get(name), later.get(name)
        if old != new:
            old_keys, new_keys = _keys_of(old), _keys_of(new)
            keys = [key for key in new_keys | old_keys if old_keys.get(key) != new_keys.get(key)]
            changes.append(
                {
                    "class": name,
                    "change": "changed" if old and new else "added" if new else "removed",
                    "keys": {
                        key: {"before": old_keys.get(key), "after": new_keys.get(key)}
                        for key in keys
                    },
                }
            )
    return changes


def _keys_of(table: ServiceClass | JobRules | None) -> dict[str, object]:
    """The keys that a table sets, with values much as a file would write them."""
    keys: dict[str, object] = {}
    for key in [each.name for each in fields(table) if each.name != "name"] if table else ():
        match value := getattr(table, key):
            case None:
                pass
            case CpuAmount(amount, relative):
                keys[key] = f"{amount * 100:.12g}%" if relative else amount
            case float() if key == "node_min":
                keys[key] = f"{value * 100:.12g}%"
            case tuple() if key == "match":
                keys |= {f"match.{kind}": list(patterns) for kind, patterns in value}
            case _:
                keys[key] = list(value) if isinstance(value, tuple) else value
    return keys


def describe_change(change: dict[str, Any]) -> str:
    """One entry of `changes_between`, as a line of text."""
    if change["change"] != "changed":
        return f"{change['class']} {change['change']}"
    keys = (f"{key} {describe_value_change(**values)}" for key, values in change["keys"].items())
    return f"{change['class']} {', '.join(keys)}"


def describe_value_change(before: object, after: object) -> str:
    def text(value: object) -> str:
        if value is None:
            return "unset"
        if type(value) is float:
            return f"{value:.12g}"
        return json.dumps(value, ensure_ascii=False).strip('"')

    return text(after) if before is None else f"{text(before)} -> {text(after)}"
