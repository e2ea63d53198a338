"""Reads what kubectl prints about nodes for people: the tables of `get`, and `describe`.

kubectl aligns a table's columns with blanks. A cell may be empty, or hold commas and single blanks.
The column that `-L` adds is titled with the label's last part, in capitals.
"""

import re
from collections.abc import Iterator, Sequence

from rackbank.common.errors import BadInput, listed, quoted
from rackbank.topology.readers.builder import TopologyBuilder, is_host
from rackbank.topology.readers.kubernetes import HOST_NAME, REGION, ZONE, ListedNode, add_nodes
from rackbank.topology.readers.tables import LEVEL_TITLES

_HEADER = re.compile(
    r"^[ \t]*+NAME(?:[ \t]++STATUS(?=.*\b(?:AGE|LABELS)\b)"
    r"|(?= {3})(?:[ \t]++(?:REGION|ZONE))++[ \t]*+$)",
    re.M | re.I,
)
"""The second form is what `-o custom-columns` gives."""
_STATUS = r"(?:Ready|NotReady|Unknown)(?:,\w++)?"
_ROW = re.compile(rf"^[ \t]*+\S++[ \t]++{_STATUS}[ \t].*\bv[0-9]++\.[0-9]", re.M | re.I)
_LABELS = re.compile(r"kubernetes\.io/[\w.-]+=", re.I)
_DESCRIBED = re.compile(r"^Name:[ \t]++\S++\s*\n(?:Roles?:.*\n\s*)?Labels:", re.M | re.I)

_ADDRESS_TITLES = "internal-ip", "external-ip"
_ADDRESS_KEYS = "internalip", "externalip", "internaldns", "externaldns", "hostname"
_NONE = "<none>"
_REMEDY = "add --show-labels to kubectl's arguments, or -o json"


def is_printed(head: str) -> bool:
    return any(each.search(head) for each in (_HEADER, _ROW, _LABELS, _DESCRIBED))


def read_printed(text: str, builder: TopologyBuilder, levels: Sequence[str]) -> None:
    """`levels` are the labels that make a location, the widest first."""
    if _DESCRIBED.search(text):
        add_nodes(list(_described_nodes(text)), builder, levels)
    elif (header := _HEADER.search(text)) is None or _titles(text, header)[-1] == "labels":
        add_nodes(list(_labelled_rows(text, builder)), builder, levels)
    else:
        _read_columns(text, header, builder, levels)


def _described_nodes(text: str) -> Iterator[ListedNode]:
    """Each part of a description starts at the margin, and continues on indented lines."""
    node, part = ListedNode(0, "", {}, []), ""
    for number, line in _lines(text):
        key, _, value = (each.strip() for each in line.partition(":"))
        if line[0].isspace():
            entry = line.strip()
        else:
            part, entry = key.lower(), value
        if part == "name" and entry:
            yield (node := ListedNode(number, entry, {}, []))
        elif part == "labels":
            node.labels.update(_labels_in(entry))
        elif part == "addresses" and key.lower() in _ADDRESS_KEYS:
            node.addresses.append(value)


def _labels_in(cell: str) -> dict[str, str]:
    pairs = (label.partition("=") for label in cell.split(","))
    return {key.lower(): value for key, equals, value in pairs if equals}


def _labelled_rows(text: str, builder: TopologyBuilder) -> Iterator[ListedNode]:
    """The rows of `--show-labels`, with or without a header. Labels come last, without blanks."""
    titles: list[str] = []
    for number, line in _lines(text):
        cells = line.split()
        if _HEADER.match(line):
            titles = line.lower().split()
        elif cells[1:] and (cells[-1].lower() == _NONE or "=" in cells[-1]) and _name_in(cells[0]):
            named = dict(zip(titles, cells, strict=False))
            addresses = [named[title] for title in _ADDRESS_TITLES if title in named]
            yield ListedNode(number, _name_in(cells[0]), _labels_in(cells[-1]), addresses)
        elif _ROW.match(line):
            raise builder.error(
                number, f"the row has no labels, or no header names them; {_REMEDY}"
            )
        else:
            _skip(number, line, builder)


def _read_columns(
    text: str, header: re.Match[str], builder: TopologyBuilder, levels: Sequence[str]
) -> None:
    titles, line = _titles(text, header), text.count("\n", 0, header.start()) + 1
    for_location = [title for title in LEVEL_TITLES if title in titles]
    if not levels and not {"region", "zone"} & {*titles}:
        levels = for_location
        if not levels:
            remedy = f"name one with --label, or {_REMEDY}"
            raise builder.error(line, f"no column is known to give a node's location; {remedy}")
    labels = {each.lower(): each.rpartition("/")[2].lower() for each in levels or (REGION, ZONE)}
    if absent := [label for label in levels if labels[label.lower()] not in titles]:
        remedy = f"add -L {absent[0]} to kubectl's arguments"
        raise BadInput(f"{builder.source}: no column has the label {quoted(absent[0])}; {remedy}")
    for label in levels:
        title = labels[label.lower()]
        if titles.count(title) > 1 and label not in (REGION, ZONE):  # Those have older names too.
            problem = f"can't tell which column {title.upper()} has the label {quoted(label)}"
            raise builder.error(line, f"{problem}; {_REMEDY}")
    unused = [title.upper() for title in for_location if title not in labels.values()]
    if unused and not levels:
        remedy = "to use that too, name each label with --label"
        builder.warn("", line, f"locations leave out {listed(unused)}; {remedy}")
    labels |= {ZONE: "zone", REGION: "region", HOST_NAME: "hostname"}
    nodes = []
    for number, row in _rows(text, builder):
        found = {label: row[title] for label, title in labels.items() if title in row}
        addresses = [row[title] for title in _ADDRESS_TITLES if title in row]
        nodes.append(ListedNode(number, _name_in(row["name"]), found, addresses))
    add_nodes(nodes, builder, levels)


def _rows(text: str, builder: TopologyBuilder) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells that aren't empty, by title. Of two with one title, the first counts."""
    header = ""
    for number, line in _lines(text):
        if _HEADER.match(line):
            header = line
        elif not (header and _name_in(line.split()[0])):
            _skip(number, line, builder)
        elif (cells := _cells(line, header)) is not None:
            pairs = reversed([*zip(header.lower().split(), cells, strict=False)])
            yield number, {title: cell for title, cell in pairs if cell.lower() not in ("", _NONE)}
        elif _ROW.match(line):
            problem = "the row is out of line with the header"
            raise builder.error(number, f"{problem}; save the table as printed, or use -o json")
        else:
            _skip(number, line, builder)


def _cells(line: str, header: str) -> list[str] | None:
    """Cuts a row beneath the titles. One that has lost its alignment must have every cell."""
    if "\t" in header and line.count("\t") == header.count("\t"):
        return [cell.strip() for cell in line.split("\t")]
    line, header = line.expandtabs(), header.expandtabs()
    starts = [each.start() for each in re.finditer(r"\S+", header)]
    cells = [
        line[start:end].rstrip() for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    has_gaps = not any(line[start - 1 : start].strip() for start in starts[1:])
    words = (c for title, c in zip(header.split(), cells, strict=True) if title != "OS-IMAGE")
    is_shifted = any(cell.startswith(" ") for cell in cells) or any("  " in cell for cell in words)
    is_aligned = has_gaps and not is_shifted
    if is_aligned and all(cells[:2]) and " " not in cells[0]:
        return cells
    splits = re.split(r" {2,}", line.strip()), line.split()
    return next((each for each in splits if len(each) == len(starts)), None)


def _titles(text: str, header: re.Match[str]) -> list[str]:
    return text[header.start() :].partition("\n")[0].lower().split()


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate((line.partition(" # ")[0] for line in text.split("\n")), 1)
    return ((number, line) for number, line in lines if line.strip()[:1] not in ("", "#"))


def _name_in(cell: str) -> str:
    """Empty if the cell names no node. With several kinds of object, a name is `node/NAME`."""
    return name if is_host(name := cell.removeprefix("node/")) else ""


def _skip(number: int, line: str, builder: TopologyBuilder) -> None:
    builder.warn("skipped lines", number, f"{quoted(line.strip())} is no node's row")
