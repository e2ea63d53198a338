"""XML, as elements that know their lines. No entity is expanded, and no other file is opened."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from rackbank.topology.text.remarks import Remarks

DEPTH_MAX = 64


@dataclass(slots=True)
class Element:
    """An XML element, with the line on which it starts."""

    tag: str
    attributes: dict[str, str]
    """Keyed by name in lower case."""
    line: int
    children: list["Element"] = field(default_factory=list)
    text: str = ""
    """The text directly inside the element, with its whitespace."""

    def is_a(self, *tags: str) -> bool:
        """Whether the element has one of these tags, which must be given in lower case."""
        return self.tag.lower() in tags

    def walk(self) -> Iterator["Element"]:
        yield self
        for child in self.children:
            yield from child.walk()


def load_xml(text: str, diagnostics: Remarks, *outer_tags: str, elements_max: int) -> Element:
    """Parses XML and returns the root element. No entity is expanded, and no other file is opened.

    Plain text may follow the root element if its tag is one of `outer_tags`.
    """
    # The text is decoded already, and a declaration would be refused anywhere but at the very top.
    text = re.sub(
        r"<\?xml\s[^<>]*>", lambda match: "\n" * match[0].count("\n"), text, count=1, flags=re.I
    )
    if end := re.search(rf"</(?:{'|'.join(outer_tags)})\s*>(?![^<]*+<)", text, re.I):
        text = text[: end.end()]  # Whatever follows is a comment or a shell prompt.
    parser, document, count = expat.ParserCreate("utf-8"), Element("", {}, 1), 0
    unclosed: list[tuple[Element, list[str]]] = [(document, [])]

    def on_start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        line, count = parser.CurrentLineNumber, count + 1
        if len(unclosed) > DEPTH_MAX:
            raise diagnostics.fault(
                line, f"nested deeper than the limit of {DEPTH_MAX}; flatten it"
            )
        if count > elements_max:
            raise diagnostics.fault(
                line, f"more elements than the limit of {elements_max:,}; drop some"
            )
        element = Element(tag, {key.lower(): value for key, value in attributes.items()}, line)
        unclosed[-1][0].children.append(element)
        unclosed.append((element, []))

    def on_end(_tag: str) -> None:
        element, pieces = unclosed.pop()
        element.text = "".join(pieces)

    def on_doctype(_name: str, _system: str | None, _public: str | None, has_subset: bool) -> None:
        if has_subset:  # The subset can declare entities, which may expand without limit.
            raise diagnostics.fault(
                parser.CurrentLineNumber, "a DOCTYPE that declares entities is refused; take it out"
            )

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
    parser.CharacterDataHandler = lambda piece: unclosed[-1][1].append(piece)
    parser.StartDoctypeDeclHandler = on_doctype
    try:
        parser.Parse(text.encode(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise diagnostics.fault(error.lineno, f"bad XML ({cause}); correct it") from None
    # Popped, because the parser is in a reference cycle that would keep the whole tree alive.
    return document.children.pop()
