"""Reads the properties of a Hadoop configuration, from XML, JSON or `name=value` lines."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rackbank.common.errors import quoted
from rackbank.common.structured import XmlElement, load_documents, value_at
from rackbank.common.text import FilePosition
from rackbank.policy.importing.draft import DraftBuilder

PREFIX = "yarn.scheduler.capacity."
PROPERTY_LINE = re.compile(rf"^[ \t]*+({re.escape(PREFIX)}[^=\n]*+)=(.*)", re.M)
ACLS_ENABLED = "yarn.acl.enable"
SUBSTITUTIONS_MAX = 20
"""In one value. This is Hadoop's own limit."""
SUBSTITUTED_CHARS_MAX = 1_000_000

_ANY_LINE = re.compile(r"[ \t]*+([\w.-]++[ \t]*+)=(.*)")
_IN_QUOTES = re.compile(r"""(["'])([^"']*+)\1""")
_VARIABLE = re.compile(r"\$\{([^}$ ]++)\}")


class HadoopProperty(NamedTuple):
    """One name and value of a Hadoop configuration."""

    name: str
    value: str
    """With its spaces, which are significant in an ACL."""
    where: FilePosition
    is_final: bool = False
    """Whether the property is marked final, so that a later one can't override it."""


def by_name(
    properties: Iterable[HadoopProperty], builder: DraftBuilder
) -> dict[str, HadoopProperty]:
    """The property that counts for each name, with each known `${variable}` replaced."""
    kept: dict[str, HadoopProperty] = {}
    for each in properties:
        earlier = kept.get(each.name, each)
        kept[each.name] = earlier if earlier.is_final else each
        if earlier.value.strip() != each.value.strip():
            name, value = quoted(each.name.removeprefix(PREFIX)), kept[each.name].value.strip()
            message = f"{name} is set twice; {quoted(value)} counts, as in YARN"
            builder.warn("settings are repeated", each.where, message)
    room = SUBSTITUTED_CHARS_MAX
    for name, each in kept.items():
        value = each.value
        for _ in range(SUBSTITUTIONS_MAX if name.startswith(PREFIX) else 0):
            if not ((found := _VARIABLE.search(value)) and found[1] in kept):
                break
            if (room := room - len(kept[found[1]].value)) < 0:
                limit = f"the limit of {SUBSTITUTED_CHARS_MAX:,} characters"
                raise builder.error(each.where, f"variables add more than {limit}; write them out")
            value = value.replace(found[0], kept[found[1]].value, 1)
        kept[name] = each._replace(value=value)
    return kept


def from_lines(text: str, builder: DraftBuilder) -> Iterator[HadoopProperty]:
    for number, line in enumerate(text.split("\n"), 1):
        if found := PROPERTY_LINE.match(line) or _ANY_LINE.match(line):
            # In `name = value`, the blank after the sign is layout. Otherwise an ACL may need it.
            value = found[2].removeprefix(" " * found[1].endswith(" "))
            in_quotes = _IN_QUOTES.fullmatch(value.strip())
            yield HadoopProperty(found[1].strip(), in_quotes[2] if in_quotes else value, number)
        elif line.strip()[:1] not in ("", "#", "!"):
            message = f"{quoted(line.strip())} is no property, and is skipped"
            builder.warn("lines are skipped", number, message)


def from_xml(configuration: XmlElement, builder: DraftBuilder) -> Iterator[HadoopProperty]:
    for element in configuration.walk():
        if element.has_tag("property"):
            fields = element.attributes | {each.tag.lower(): each.text for each in element.children}
            line = next((c.line for c in element.children if c.has_tag("value")), element.line)
            is_final = fields.get("final", "").strip().lower() == "true"
            yield HadoopProperty(
                fields.get("name", "").strip(), fields.get("value", ""), line, is_final
            )
        elif element.tag.rpartition(":")[2] == "include":
            message = f"the included file {quoted(element.attributes.get('href', ''))} is not read"
            remedy = "paste its properties in, if they are about queues"
            builder.warn("files are included", element.line, f"{message}; {remedy}")


def from_json(text: str, builder: DraftBuilder) -> Iterator[HadoopProperty]:
    """Finds properties at any depth: as the resource manager lists them, or as an object's keys."""
    pending = load_documents(text, builder, is_json=True)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += reversed(item)
        elif item and isinstance(item, dict):
            pending += reversed(item.values())
            named = value_at(item, "name") or value_at(item, "key")
            values = [value for key, value in item.items() if key.lower() == "value"]
            for key, value in [*item.items(), *((named, each) for each in values)]:
                if isinstance(key, str) and (name := key.strip()).startswith(
                    (PREFIX, ACLS_ENABLED)
                ):
                    where = quoted(name.removeprefix(PREFIX))
                    if isinstance(value, list | dict):
                        raise builder.error(where, "the value is not text; write it in quotes")
                    yield HadoopProperty(name, "" if value is None else str(value), where)
