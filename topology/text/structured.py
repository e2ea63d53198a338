"""JSON and YAML, as plain lists, tables and text."""

import json
import re
from typing import Any

from rackbank.topology.text.remarks import Remarks

DEPTH_MAX = 64
ALIASED_MAX = 1_000_000


class Table(dict[str, Any]):
    """A YAML mapping, which knows where it began."""

    line = 1


def load(text: str, found: Remarks, *, is_json: bool) -> list[Any]:
    """Each document of the file."""
    return _load_json(text, found) if is_json else _load_yaml(text, found)


def value_at(table: object, *keys: str) -> Any:
    """None unless each key, in whatever letter case, leads on to the next."""
    for key in keys:
        if not isinstance(table, dict):
            return None
        table = table.get(key) or _in_any_case(table, key)
    return table


def _in_any_case(table: dict[str, Any], key: str) -> Any:
    for spelt in reversed(table):
        if spelt.lower() == key:
            return table[spelt]
    return None


def list_at(table: object, *keys: str) -> list[Any]:
    value = value_at(table, *keys)
    return value if isinstance(value, list) else []


def _load_json(text: str, found: Remarks) -> list[Any]:
    """Several may follow one another, as `jq` prints them."""
    documents, decoder, gap = [], json.JSONDecoder(), re.compile(r"(?:\s|#[^\n]*+)*+")
    at = 0
    try:
        while (blank := gap.match(text, at)) and blank.end() < len(text):
            document, at = decoder.raw_decode(text, blank.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise found.fault(error.lineno, f"bad JSON ({error.msg}); save the file again") from None
    except (RecursionError, ValueError):
        raise found.fault(1, "the JSON is nested too deeply, or has an endless number") from None
    return documents


def _load_yaml(text: str, found: Remarks) -> list[Any]:
    """Built from the parser's events, which keeps line numbers and bounds the depth. Every scalar
    stays text, so that a rack called 010 or no isn't turned into something else."""
    import yaml

    open_items: list[tuple[list[Any], Any, int]] = [([], None, 0)]
    anchored: dict[str | None, tuple[Any, int]] = {}
    size = 0
    """Values so far, an alias counting as all that it stands for."""
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                open_items.append(([], event, size))
                if len(open_items) > DEPTH_MAX:
                    raise found.fault(_line_of(event), "nested too deeply; flatten it")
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
                    raise found.fault(_line_of(event), "aliases repeat too much; write it out")
            else:
                continue
            anchored[event.anchor] = value, size - size_before
            open_items[-1][0].append(value)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "bad text")
        raise found.fault(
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
