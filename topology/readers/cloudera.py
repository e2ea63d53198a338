"""Reads Cloudera Manager's topology.map, an XML list of hosts and racks."""

from rackbank.common.structured import load_xml
from rackbank.topology.hostlist import HOSTS_MAX
from rackbank.topology.readers.aliases import HostEntry, add_entries
from rackbank.topology.readers.builder import TopologyBuilder

ELEMENTS_MAX = 4 * HOSTS_MAX
"""A host has an element for each of its names and addresses."""


def read_topology_map(text: str, builder: TopologyBuilder) -> None:
    entries = []
    for element in load_xml(text, builder, "topology", elements_max=ELEMENTS_MAX).walk():
        if element.has_tag("node"):
            name = element.attributes.get("name", "").strip()
            rack = element.attributes.get("rack", "").strip()
            if not (name and rack):
                raise builder.error(element.line, "a node needs a name and a rack; give it both")
            entries.append(
                HostEntry(element.line, name, builder.parse_location(element.line, rack))
            )
    add_entries(entries, builder)
