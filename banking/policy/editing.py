"""Changes one class's keys in a policy's text, and keeps its comments and layout."""

from collections.abc import Mapping
from typing import Any

import tomlkit
import tomlkit.items

from rackbank.banking.policy.file import parse_policy
from rackbank.topology.text.inputs import BadInput, parse_toml, quoted, suggestion

Value = float | str | None


def with_keys(text: str, name: str, keys: Mapping[str, Value], *, create: bool) -> str:
    """None takes a key out. Whether the values are sound is for `parse_policy` to say."""
    known = parse_policy(text, "the policy in force").classes
    if name not in known and not create:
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
            document["classes"][name][key] = _as_written(value)
        elif key in document["classes"][name]:
            del document["classes"][name][key]
    edited: str = document.as_string()
    if name not in parse_toml(edited, "the new policy").get("classes", ()):  # Its last key went.
        return with_keys(edited, name, {}, create=True)
    return edited


def _as_written(value: float | str) -> float | str:
    """A number that came as text becomes one, and 60.0 is written 60."""
    try:
        number = float(value)
    except ValueError:
        return str(value).strip()
    return int(number) if number.is_integer() and abs(number) < 1e15 else number
