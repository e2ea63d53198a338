from collections.abc import Mapping
from typing import Any

from rackbank.common.errors import BadInput, quoted, suggestion
from rackbank.common.text import parse_toml
from rackbank.policy.file import parse_policy

KeyValue = float | str | None


def set_class_keys(text: str, name: str, keys: Mapping[str, KeyValue], *, create: bool) -> str:
    """Returns the text with class `name`'s keys set, keeping its comments and layout.

    A value of None removes the key. The values aren't checked: pass the result to `parse_policy`.
    """
    import tomlkit.items  # Only here, since the agent loads this module.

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
