"""The capacity scheduler's properties: from Hadoop's XML, from JSON, or one to a line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.markup import Element
from rackbank.topology.text.remarks import Place
from rackbank.topology.text.structured import load, value_at

PREFIX = "yarn.scheduler.capacity."
LINE = re.compile(rf"^[ \t]*+({re.escape(PREFIX)}[^=\n]*+)=(.*)", re.M)


class Property(NamedTuple):
    """One name and value of a Hadoop configuration."""

    name: str
    value: str
    """With its spaces, which are significant in an ACL."""
    place: Place
    is_final: bool = False
    """Whether the property is marked final, so that a later one can't override it."""


def from_xml(configuration: Element, diagnostics: ImportRemarks) -> Iterator[Property]:
    for element in configuration.walk():
        if element.is_a("property"):
            fields = element.attributes | {each.tag.lower(): each.text for each in element.children}
            line = next(
                (each.line for each in element.children if each.is_a("value")), element.line
            )
            is_final = fields.get("final", "").strip().lower() == "true"
            yield Property(fields.get("name", "").strip(), fields.get("value", ""), line, is_final)
        elif element.tag.rpartition(":")[2] == "include":
            diagnostics.warn(
                "files are included",
                element.line,
                f"the included file {quoted(element.attributes.get('href', ''))} is not read; "
                "paste its properties in, if they are about queues",
            )


def from_json(text: str, diagnostics: ImportRemarks) -> Iterator[Property]:
    """Finds properties at any depth: as the resource manager lists them, or as an object's keys."""
    pending = load(text, diagnostics, is_json=True)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += reversed(item)
        elif item and isinstance(item, dict):
            pending += reversed(item.values())
            named = value_at(item, "name") or value_at(item, "key")
            values = [value for key, value in item.items() if key.lower() == "value"]
            for key, value in [*item.items(), *((named, each) for each in values)]:
                if isinstance(key, str) and (name := key.strip()).startswith(PREFIX):
                    position = quoted(name.removeprefix(PREFIX))
                    if isinstance(value, list | dict):
                        raise diagnostics.fault(
                            position, "the value is not text; write it in quotes"
                        )
                    yield Property(name, "" if value is None else str(value), position)


def from_lines(text: str) -> Iterator[Property]:
    for number, line in enumerate(text.split("\n"), 1):
        if match := LINE.match(line):
            yield Property(match[1].strip(), match[2], number)
