"""Reads what `kubectl get nodes` prints with `-o json` or `-o yaml`, and places nodes by labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from rackbank.common.errors import BadInput, quoted, suggestion
from rackbank.common.structured import list_at, value_at
from rackbank.common.text import FilePosition
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers.builder import TopologyBuilder, is_host

REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"
_BEFORE_1_17 = {
    REGION: "failure-domain.beta.kubernetes.io/region",
    ZONE: "failure-domain.beta.kubernetes.io/zone",
}
HOST_NAME = "kubernetes.io/hostname"


class ListedNode(NamedTuple):
    """A Kubernetes node as the file lists it. Its label names are in lower case."""

    where: FilePosition
    name: str
    labels: dict[str, str]
    addresses: list[str]


def read_node_list(documents: list[Any], builder: TopologyBuilder, levels: Sequence[str]) -> None:
    """Reads JSON or YAML. `levels` are the labels that make a location, the widest first."""
    items = [
        item
        for each in documents
        for item in (each if isinstance(each, list) else list_at(each, "items") or [each])
    ]
    if documents and value_at(value_at(documents[-1], "metadata"), "continue"):
        text = "the list is one page of several, so nodes are missing; fetch it without a limit"
        builder.warn("", "metadata.continue", text)
    nodes = []
    for index, item in enumerate(items):
        metadata, kind = value_at(item, "metadata"), value_at(item, "kind") or "node"
        name, where = value_at(metadata, "name"), getattr(item, "line", f"items[{index}]")
        if isinstance(name, str) and isinstance(kind, str) and kind.lower() == "node":
            raw_labels = value_at(metadata, "labels")
            pairs = raw_labels.items() if isinstance(raw_labels, dict) else ()
            labels = {key.lower(): value for key, value in pairs if isinstance(value, str)}
            listed = (value_at(each, "address") for each in list_at(item, "status", "addresses"))
            addresses = [each for each in listed if isinstance(each, str)]
            nodes.append(ListedNode(where, name, labels, addresses))
        elif item and not str(kind).lower().endswith("list"):
            builder.warn(
                "items that are no nodes", where, "the item is no named Node, and is skipped"
            )
    add_nodes(nodes, builder, levels)


def add_nodes(nodes: list[ListedNode], builder: TopologyBuilder, levels: Sequence[str]) -> None:
    for label, older in _BEFORE_1_17.items():
        for node in nodes:
            if older in node.labels:
                node.labels.setdefault(label, node.labels[older])
    # Other nodes' labels give the region for one that lacks it, unless two regions have its zone.
    pairs = {(n.labels[ZONE], n.labels[REGION]) for n in nodes if {ZONE, REGION} <= n.labels.keys()}
    uses = Counter(zone for zone, _ in pairs)
    regions = {zone: region for zone, region in pairs if uses[zone] == 1}
    known = {label for node in nodes for label in node.labels}
    for level in levels:
        if nodes and level.lower() not in known:
            remedy = suggestion(level, sorted(known))
            raise BadInput(f"{builder.source}: no node has the label {quoted(level)}; {remedy}")
    used = [level.lower() for level in levels or (REGION, ZONE) if level.lower() in known] or [ZONE]
    for where, name, labels, addresses in nodes:
        if labels.get(ZONE) in regions:
            labels.setdefault(REGION, regions[labels[ZONE]])
        parts = [labels.get(level, "").replace("/", "-") for level in used]
        location = builder.parse_location(where, "/".join(parts).strip("/") or DEFAULT_LOCATION)
        if "" in parts:
            missing = used[parts.index("")]
            text = f"{name} lacks the label {missing}, and is taken to be in {location}"
            builder.warn("nodes that lack a label", where, text)
        if HOST_NAME in labels:
            addresses.append(labels[HOST_NAME])
        builder.add_host(where, name, location, [*filter(is_host, addresses)])
