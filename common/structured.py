"""Parses users' JSON, YAML and XML, with line numbers and with limits on depth and size."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.parsers import expat

from rackbank.common.text import Diagnostics

DEPTH_MAX = 64
ALIASED_MAX = 1_000_000
"""How many values YAML aliases may add to a document, beyond one for each character of its text."""
_XML_DECLARATION = re.compile(r"<\?xml\s[^<>]*>", re.I)


class YamlMapping(dict[str, Any]):
    """A YAML mapping, with the line on which it starts."""

    line = 1


def load_documents(text: str, diagnostics: Diagnostics, *, is_json: bool) -> list[Any]:
    """Parses JSON or YAML, and returns the file's documents as plain lists, dicts and scalars."""
    return _load_json(text, diagnostics) if is_json else _load_yaml(text, diagnostics)


def value_at(table: object, *keys: str) -> Any:
    """The value at a path of keys, which may be in any letter case, or None if there is none."""
    for key in keys:
        if not isinstance(table, dict):
            return None
        in_any_case = (table[each] for each in reversed(table) if each.lower() == key)
        table = table.get(key) or next(in_any_case, None)
    return table


def list_at(table: object, *keys: str) -> list[Any]:
    value = value_at(table, *keys)
    return value if isinstance(value, list) else []


def _load_json(text: str, diagnostics: Diagnostics) -> list[Any]:
    """Several documents may follow one another, as `jq` prints them."""
    documents, decoder, gap = [], json.JSONDecoder(), re.compile(r"(?:\s|#[^\n]*+)*+")
    offset = 0
    try:
        while (blank := gap.match(text, offset)) and blank.end() < len(text):
            document, offset = decoder.raw_decode(text, blank.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        message = f"bad JSON ({error.msg}); save the file again"
        raise diagnostics.error(error.lineno, message) from None
    except (RecursionError, ValueError):
        message = "the JSON is nested too deeply, or has an endless number"
        raise diagnostics.error(1, message) from None
    return documents


def _load_yaml(text: str, diagnostics: Diagnostics) -> list[Any]:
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
                    raise diagnostics.error(_line_of(event), "nested too deeply; flatten it")
                continue
            value: Any
            size_before, size = size, size + 1
            if isinstance(event, yaml.CollectionEndEvent):
                value, event, size_before = open_items.pop()
                if isinstance(event, yaml.MappingStartEvent):
                    value = _yaml_mapping(value, _line_of(event))
            elif isinstance(event, yaml.ScalarEvent):
                value = event.value
            elif isinstance(event, yaml.AliasEvent):
                value, more = anchored.get(event.anchor, (None, 0))
                if (size := size + more) > len(text) + ALIASED_MAX:
                    message = "aliases repeat too much; write it out"
                    raise diagnostics.error(_line_of(event), message)
            else:
                continue
            anchored[event.anchor] = value, size - size_before
            open_items[-1][0].append(value)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "bad text")
        message = f"bad YAML ({problem}); correct it"
        raise diagnostics.error(mark.line + 1 if mark else 1, message) from None
    return open_items[0][0]


def _yaml_mapping(items: list[Any], line: int) -> YamlMapping:
    pairs = zip(items[::2], items[1::2], strict=True)
    table = YamlMapping(pair for pair in pairs if type(pair[0]) is str)
    table.line = line
    return table


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1


@dataclass(slots=True)
class XmlElement:
    """An XML element, with the line on which it starts."""

    tag: str
    attributes: dict[str, str]
    """Keyed by name in lower case."""
    line: int
    children: list["XmlElement"] = field(default_factory=list)
    text: str = ""
    """The text directly inside the element, with its whitespace."""

    def has_tag(self, *tags: str) -> bool:
        """Whether the element has one of these tags, which must be given in lower case."""
        return self.tag.lower() in tags

    def walk(self) -> Iterator["XmlElement"]:
        yield self
        for child in self.children:
            yield from child.walk()


def load_xml(
    text: str, diagnostics: Diagnostics, *outer_tags: str, elements_max: int
) -> XmlElement:
    """Parses XML and returns the root element. No entity is expanded, and no other file is opened.

    Plain text may follow the root element if its tag is one of `outer_tags`.
    """
    # The text is decoded already, and a declaration would be refused anywhere but at the very top.
    text = _XML_DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), text, count=1)
    if end := re.search(rf"</(?:{'|'.join(outer_tags)})\s*>(?![^<]*+<)", text, re.I):
        text = text[: end.end()]  # Whatever follows is a comment or a shell prompt.
    parser, document, count = expat.ParserCreate("utf-8"), XmlElement("", {}, 1), 0
    unclosed: list[tuple[XmlElement, list[str]]] = [(document, [])]

    def on_start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        line, count = parser.CurrentLineNumber, count + 1
        if len(unclosed) > DEPTH_MAX:
            message = f"nested deeper than the limit of {DEPTH_MAX}; flatten it"
            raise diagnostics.error(line, message)
        if count > elements_max:
            message = f"more elements than the limit of {elements_max:,}; drop some"
            raise diagnostics.error(line, message)
        element = XmlElement(tag, {key.lower(): value for key, value in attributes.items()}, line)
        unclosed[-1][0].children.append(element)
        unclosed.append((element, []))

    def on_end(_tag: str) -> None:
        element, pieces = unclosed.pop()
        element.text = "".join(pieces)

    def on_doctype(_name: str, _system: str | None, _public: str | None, has_subset: bool) -> None:
        if has_subset:  # The subset can declare entities, which may expand without limit.
            message = "a DOCTYPE that declares entities is refused; take it out"
            raise diagnostics.error(parser.CurrentLineNumber, message)

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
    parser.CharacterDataHandler = lambda piece: unclosed[-1][1].append(piece)
    parser.StartDoctypeDeclHandler = on_doctype
    try:
        parser.Parse(text.encode(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise diagnostics.error(error.lineno, f"bad XML ({cause}); correct it") from None
    # Popped, because the parser is in a reference cycle that would keep the whole tree alive.
    return document.children.pop()
