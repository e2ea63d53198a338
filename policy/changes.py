"""Changes to a policy: comparing two policies, and editing one class in a policy's text."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rackbank.common.errors import BadInput, quoted, suggestion
from rackbank.common.text import parse_toml
from rackbank.common.times import exact_duration
from rackbank.policy.classes import (
    CpuAmount,
    JobRules,
    MemoryAmount,
    NoticeRules,
    Policy,
    ServiceClass,
    TopLevelKeys,
)
from rackbank.policy.file import parse_policy

JOBS, NOTICES, TOP_LEVEL = "[jobs]", "[notices]", "[top level]"
"""The names under which changes outside the classes are listed. No class can have such a name."""

_Table = ServiceClass | JobRules | NoticeRules | TopLevelKeys
_DURATIONS = "half_life", "max_over", "after"

KeyValue = float | str | None


def changes_between(before: Policy, after: Policy) -> list[dict[str, Any]]:
    """For each class that differs: whether it is added, removed or changed, and in which keys."""
    changes = []
    earlier, later = _tables_of(before), _tables_of(after)
    for name in later | earlier:
        old, new = earlier.get(name), later.get(name)
        if old != new:
            old_keys, new_keys = _keys_of(old), _keys_of(new)
            keys = {
                key: {"before": old_keys.get(key), "after": new_keys.get(key)}
                for key in new_keys | old_keys
                if old_keys.get(key) != new_keys.get(key)
            }
            change = "changed" if old and new else "added" if new else "removed"
            changes.append({"class": name, "change": change, "keys": keys})
    return changes


def _tables_of(policy: Policy) -> dict[str, _Table]:
    top, notices = TopLevelKeys(policy.top.half_life), policy.top.notices
    tables: dict[str, _Table] = {**policy.tables, JOBS: policy.jobs, TOP_LEVEL: top}
    return tables | {NOTICES: notices} if notices else tables


def _keys_of(table: _Table | None) -> dict[str, object]:
    """The keys that a table sets, with values much as a file would write them."""
    keys: dict[str, object] = {}
    for key in [each.name for each in fields(table)] if table else ():
        match value := getattr(table, key):
            case _ if value is None or key in ("name", "template"):
                pass
            case MemoryAmount():
                keys[key] = str(value)
            case float() if key in _DURATIONS:
                keys[key] = exact_duration(value)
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


def set_class_keys(text: str, name: str, keys: Mapping[str, KeyValue], *, create: bool) -> str:
    """Returns the text with class `name`'s keys set, keeping its comments and layout.

    A value of None removes the key. The values aren't checked: pass the result to `parse_policy`.
    """
    import tomlkit.items  # Only here, since the agent loads this module.

    policy = parse_policy(text, "the policy in force")
    name, known = policy.spelt(name), parse_toml(text, "the policy in force")["classes"]
    # Setting a key for one instance makes an exception to its template.
    if not (policy.find(name) or create):
        remedy = f"add it with --create, or {suggestion(name, known)}"
        raise BadInput(f"the policy has no class {quoted(name)}; {remedy}")
    document: Any = tomlkit.parse(text)
    if name not in known and isinstance(document["classes"], tomlkit.items.InlineTable):
        document["classes"][name] = tomlkit.inline_table()
    elif name not in known:
        text = f"{text.rstrip()}\n\n[classes.{tomlkit.key(name).as_string()}]\n"
        parse_policy(text, "the new policy")
        document = tomlkit.parse(text)
    for key, value in keys.items():
        if value is not None:
            document["classes"][name][key] = _toml_value(value)
        elif key in document["classes"][name]:
            del document["classes"][name][key]
    edited: str = document.as_string()
    # A class that is written with dotted keys disappears along with its last key.
    if name not in parse_toml(edited, "the new policy").get("classes", ()):
        return set_class_keys(edited, name, {}, create=True)
    return edited


def _toml_value(value: float | str) -> float | str:
    """Turns a numeric string into a number, and 60.0 into 60."""
    try:
        number = float(value)
    except ValueError:
        return str(value).strip()
    return int(number) if number.is_integer() and abs(number) < 1e15 else number
