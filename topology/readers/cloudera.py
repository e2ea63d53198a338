"""Reads Cloudera Manager's topology.map, an XML list of hosts and racks."""

from rackbank.topology.hostlist import HOSTS_MAX
from rackbank.topology.readers.aliases import Mention, add_linked
from rackbank.topology.readers.findings import Findings
from rackbank.topology.text.markup import load_xml

ELEMENTS_MAX = 4 * HOSTS_MAX
"""A host has an element for each of its names and addresses."""


def read(text: str, builder: Findings) -> None:
    entries = []
    for element in load_xml(text, builder, "topology", elements_max=ELEMENTS_MAX).walk():
        if element.is_a("node"):
            name = element.attributes.get("name", "").strip()
            rack = element.attributes.get("rack", "").strip()
            if not (name and rack):
                raise builder.fault(element.line, "a node needs a name and a rack; give it both")
            entries.append(Mention(element.line, name, builder.location(element.line, rack)))
    add_linked(entries, builder)
