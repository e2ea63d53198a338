"""JSON and YAML, as plain lists, tables and text."""

import json
import re
from typing import Any

from rackbank.topology.text.remarks import Remarks

DEPTH_MAX = 64
ALIASED_MAX = 1_000_000
"""How many values YAML aliases may add to a document, beyond one for each character of its text."""


class Table(dict[str, Any]):
    """A YAML mapping, with the line on which it starts."""

    line = 1


def load(text: str, diagnostics: Remarks, *, is_json: bool) -> list[Any]:
    """Parses JSON or YAML, and returns the file's documents as plain lists, dicts and scalars."""
    return _load_json(text, diagnostics) if is_json else _load_yaml(text, diagnostics)


def value_at(table: object, *keys: str) -> Any:
    """The value at a path of keys, which may be in any letter case, or None if there is none."""
    for key in keys:
        if not isinstance(table, dict):
            return None
        table = table.get(key) or _in_any_case(table, key)
    return table


def _in_any_case(table: dict[str, Any], key: str) -> Any:
    for spelling in reversed(table):
        if spelling.lower() == key:
            return table[spelling]
    return None


def list_at(table: object, *keys: str) -> list[Any]:
    value = value_at(table, *keys)
    return value if isinstance(value, list) else []


def _load_json(text: str, diagnostics: Remarks) -> list[Any]:
    """Several documents may follow one another, as `jq` prints them."""
    documents, decoder, gap = [], json.JSONDecoder(), re.compile(r"(?:\s|#[^\n]*+)*+")
    offset = 0
    try:
        while (blank := gap.match(text, offset)) and blank.end() < len(text):
            document, offset = decoder.raw_decode(text, blank.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise diagnostics.fault(
            error.lineno, f"bad JSON ({error.msg}); save the file again"
        ) from None
    except (RecursionError, ValueError):
        raise diagnostics.fault(
            1, "the JSON is nested too deeply, or has an endless number"
        ) from None
    return documents


def _load_yaml(text: str, diagnostics: Remarks) -> list[Any]:
    """Builds documents from the parser's events, which keeps line numbers and bounds the depth.

    Every scalar stays a string, so that a rack called 010 or no isn't turned into something else.
    """
    import yaml

    open_items: list[tuple[list[Any], Any, int]] = [([], None, 0)]
    anchored: dict[str | None, tuple[Any, int]] = {}
    size = 0
    """The number of values so far. An alias counts as all the values that it repeats."""
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                open_items.append(([], event, size))
                if len(open_items) > DEPTH_MAX:
                    raise diagnostics.fault(_line_of(event), "nested too deeply; flatten it")
                continue
            value: Any
            size_before, size = size, size + 1
            if isinstance(event, yaml.CollectionEndEvent):
                value, event, size_before = open_items.pop()
                if isinstance(event, yaml.MappingStartEvent):
                    value = _table(value, _line_of(event))
            elif isinstance(event, yaml.ScalarEvent):
                value = event.value
            elif isinstance(event, yaml.AliasEvent):
                value, more = anchored.get(event.anchor, (None, 0))
                if (size := size + more) > len(text) + ALIASED_MAX:
                    raise diagnostics.fault(
                        _line_of(event), "aliases repeat too much; write it out"
                    )
            else:
                continue
            anchored[event.anchor] = value, size - size_before
            open_items[-1][0].append(value)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "bad text")
        raise diagnostics.fault(
            mark.line + 1 if mark else 1, f"bad YAML ({problem}); correct it"
        ) from None
    return open_items[0][0]


def _table(items: list[Any], line: int) -> Table:
    table = Table(
        pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str
    )
    table.line = line
    return table


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1
