"""Changes to a policy: comparing two policies, and editing one class in a policy's text."""

import json
from collections.abc import Collection, Mapping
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

TOP_CLASS = "/"
"""The name by which `set_class_keys` sets a key at the top of the file."""
NONE = "none"
_LIFTING: dict[str, float | str] = {
    "min": 0,
    "max": "100%",
    "half_life": 0,
    "max_over": 0,
    "node_memory_max": "100%",
}
"""The keys that may be `NONE`, and the values with which an exception lifts its template's."""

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

    A value of None removes the key. So does `NONE`, which also lifts what a template would give.
    The values aren't checked: pass the result to `parse_policy`.
    """
    import tomlkit.items  # Only here, since the agent loads this module.

    if name == TOP_CLASS:
        if keys.keys() != {"half_life"}:
            raise BadInput(f"{TOP_CLASS} is the top of the file, which takes only --half-life")
        top = tomlkit.parse(text)
        _set_keys(top, keys, inherited=())
        return top.as_string()
    policy = parse_policy(text, "the policy in force")
    name, known = policy.canonical_name(name), parse_toml(text, "the policy in force")["classes"]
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
    inherited = _inherited_keys(policy, name)
    if "max" in keys and keys["max"] in (None, NONE) and "max" not in inherited:
        keys = {"max_over": NONE, **keys}  # It can't be left without a max.
    _set_keys(document["classes"][name], keys, inherited)
    edited: str = document.as_string()
    # A class that is written with dotted keys disappears along with its last key.
    if name not in parse_toml(edited, "the new policy").get("classes", ()):
        return set_class_keys(edited, name, {}, create=True)
    return edited


def _inherited_keys(policy: Policy, name: str) -> set[str]:
    """The keys that a class gets from templates."""
    templates = policy.templates
    if not (templates and (resolved := templates.resolve(name))):
        return set()
    return {key for table in resolved.tables if table != name for key in templates.tables[table]}


def _set_keys(table: Any, keys: Mapping[str, KeyValue], inherited: Collection[str]) -> None:
    for key, given in keys.items():
        is_none = given == NONE and key in _LIFTING
        value = (_LIFTING[key] if key in inherited else None) if is_none else given
        if value is not None:
            table[key] = _toml_value(value)
        elif key in table:
            del table[key]


def _toml_value(value: float | str) -> float | str:
    """Turns a numeric string into a number, and 60.0 into 60."""
    try:
        number = float(value)
    except ValueError:
        return str(value).strip()
    return int(number) if number.is_integer() and abs(number) < 1e15 else number
