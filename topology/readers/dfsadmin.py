"""Reads what `hdfs dfsadmin` prints with `-printTopology` and with `-report`.

Both say exactly which name and address belong together, and a rack's letter case counts, so none of
the guesses of `tables.py` apply.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from rackbank.common.errors import quoted
from rackbank.topology.layout import is_ip_address, without_port
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers.builder import TopologyBuilder, is_host

PRINTED = re.compile(r"^[ \t]*+Rack: ++/.*\n\s*+\S++(?:[ \t]++\(|(?<=[0-9])(?:\s|$))", re.I | re.M)
REPORT = re.compile(r"^[ \t]*+Name: ++\S*:[0-9]++(?: ++\(\S*\))?[ \t]*+$", re.I | re.M)

_DATA_NODE = re.compile(r"(\S+)(?:\s+\((\S+)\))?")
_SECTION = re.compile(r"(live|dead|[a-z ]+?) datanodes \(([0-9]{1,9})\):", re.I)
_NO_NAMES = "localhost", "localhost.localdomain", "null"


@dataclass(slots=True)
class _DataNode:
    """A data node as dfsadmin lists it."""

    line: int
    names: list[str] = field(default_factory=list)
    """Its names, the best first, and then its address."""
    rack: str = DEFAULT_LOCATION
    """A report has no line for the default rack."""
    section: str = ""


def read_printed_topology(text: str, builder: TopologyBuilder) -> None:
    """Reads each rack's line, and the data nodes beneath it."""
    rack = ""
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if line.lower().startswith("rack:"):
            rack = line.partition(":")[2].strip()
        elif rack and line and not line.startswith("#"):
            names = _names_in(line)
            if (raw[0].isspace() or ":" in line.split()[0].rstrip(":")) and is_host(names[-1]):
                _add(_DataNode(number, names, rack), builder)
            else:
                builder.warn("skipped lines", number, f"{quoted(line)} names no data node")


def read_report(text: str, builder: TopologyBuilder) -> None:
    """Reads each data node's paragraph. A dead one counts, unless its host is also listed alive."""
    nodes: list[_DataNode] = []
    section, announced = "", {}
    for number, raw in enumerate(text.split("\n"), 1):
        key, _, value = (each.strip() for each in raw.partition(":"))
        if heading := _SECTION.match(raw.strip()):
            announced[section := heading[1].lower()] = number, int(heading[2])
        elif key.lower() == "name" and value:
            nodes.append(_DataNode(number, _names_in(value), section=section))
        elif key.lower() == "hostname" and nodes:
            nodes[-1].names.insert(0, value)
        elif key.lower() == "rack" and nodes and value.startswith("/"):
            nodes[-1].rack = value
    counts = Counter(node.section for node in nodes)
    for section, (number, count) in announced.items():
        if counts[section] < count:
            text = f"only {counts[section]:,} of the {count:,} {section} data nodes follow"
            builder.warn("lists that are cut short", number, text)
    for node in sorted(nodes, key=lambda node: node.section == "dead"):
        _add(node, builder, keep_first=node.section == "dead")


def _names_in(text: str) -> list[str]:
    """The name and the address in `10.0.0.1:9866 (n1)`. The name may be missing."""
    found = _DATA_NODE.match(text)
    assert found
    address = without_port(found[1])
    if address == found[1] and address.count(":") > 2:  # IPv6 comes without brackets.
        address = address.rpartition(":")[0]
    return [found[2], address] if found[2] else [address]


def _add(node: _DataNode, builder: TopologyBuilder, *, keep_first: bool = False) -> None:
    *others, address = node.names
    names = [each.rstrip(".") for each in others if is_host(each) and each.lower() not in _NO_NAMES]
    name, *aliases = sorted([*names, address], key=is_ip_address)
    location = builder.parse_location(node.line, node.rack)
    builder.add_host(node.line, name, location, aliases, keep="first" if keep_first else "last")
