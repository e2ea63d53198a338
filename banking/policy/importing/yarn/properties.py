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
    name: str
    value: str
    """With its blanks, which mean something in an ACL."""
    place: Place
    is_final: bool = False


def from_xml(configuration: Element, remarks: ImportRemarks) -> Iterator[Property]:
    for element in configuration.walk():
        if element.is_a("property"):
            stated = element.attributes | {each.tag.lower(): each.text for each in element.children}
            line = next(
                (each.line for each in element.children if each.is_a("value")), element.line
            )
            is_final = stated.get("final", "").strip().lower() == "true"
            yield Property(stated.get("name", "").strip(), stated.get("value", ""), line, is_final)
        elif element.tag.rpartition(":")[2] == "include":
            remarks.warn(
                "files are included",
                element.line,
                f"the included file {quoted(element.attributes.get('href', ''))} is not read; "
                "paste its properties in, if they are about queues",
            )


def from_json(text: str, remarks: ImportRemarks) -> Iterator[Property]:
    """As the resource manager lists them, or as keys of a table, however deep either lies."""
    pending = load(text, remarks, is_json=True)[::-1]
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
                    place = quoted(name.removeprefix(PREFIX))
                    if isinstance(value, list | dict):
                        raise remarks.fault(place, "the value is not text; write it in quotes")
                    yield Property(name, "" if value is None else str(value), place)


def from_lines(text: str) -> Iterator[Property]:
    for number, line in enumerate(text.split("\n"), 1):
        if stated := LINE.match(line):
            yield Property(stated[1].strip(), stated[2], number)
