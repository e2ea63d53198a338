"""What `kubectl get nodes` prints with `-o json`, `-o yaml` or `--show-labels`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers.findings import Findings, is_host
from rackbank.topology.text.inputs import BadInput, quoted, suggestion
from rackbank.topology.text.remarks import Place
from rackbank.topology.text.structured import list_at, value_at

REGION, ZONE = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"
_BEFORE_1_17 = {
    REGION: "failure-domain.beta.kubernetes.io/region",
    ZONE: "failure-domain.beta.kubernetes.io/zone",
}
_HOST_NAME = "kubernetes.io/hostname"


@dataclass(slots=True)
class _Node:
    place: Place
    name: str
    labels: dict[str, str]
    addresses: list[str]


def read(documents: list[Any], found: Findings, levels: Sequence[str]) -> None:
    items = [
        item
        for each in documents
        for item in (each if isinstance(each, list) else list_at(each, "items") or [each])
    ]
    nodes = []
    for index, item in enumerate(items):
        metadata, kind = value_at(item, "metadata"), value_at(item, "kind") or "node"
        name = value_at(metadata, "name")
        if isinstance(name, str) and isinstance(kind, str) and kind.lower() == "node":
            stated = value_at(metadata, "labels")
            pairs = stated.items() if isinstance(stated, dict) else ()
            labels = {key.lower(): value for key, value in pairs if isinstance(value, str)}
            addresses = []
            for each in list_at(item, "status", "addresses"):
                if isinstance(address := value_at(each, "address"), str):
                    addresses.append(address)
            nodes.append(_Node(getattr(item, "line", f"items[{index}]"), name, labels, addresses))
    _place(nodes, found, levels)


def read_table(text: str, found: Findings, levels: Sequence[str]) -> None:
    nodes = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.partition("#")[0].split()
        if cells[1:] and "kubernetes.io/" in cells[-1].lower() and "=" in cells[-1]:
            pairs = (label.partition("=") for label in cells[-1].split(","))
            nodes.append(_Node(number, cells[0], {k.lower(): value for k, _, value in pairs}, []))
    _place(nodes, found, levels)


def _place(nodes: list[_Node], found: Findings, levels: Sequence[str]) -> None:
    for label, older in _BEFORE_1_17.items():
        for node in nodes:
            if older in node.labels:
                node.labels.setdefault(label, node.labels[older])
    # A zone's name is unique, so one node's labels give the region for another that lacks it.
    regions = {
        n.labels[ZONE]: n.labels[REGION] for n in nodes if REGION in n.labels and ZONE in n.labels
    }
    known = {label for node in nodes for label in node.labels}
    for level in levels:
        if nodes and level.lower() not in known:
            remedy = suggestion(level, sorted(known))
            raise BadInput(f"{found.source}: no node has the label {quoted(level)}; {remedy}")
    used = [level.lower() for level in levels or (REGION, ZONE) if level.lower() in known] or [ZONE]
    for node in nodes:
        place, name, labels, addresses = node.place, node.name, node.labels, node.addresses
        if labels.get(ZONE) in regions:
            labels.setdefault(REGION, regions[labels[ZONE]])
        parts = [labels.get(level, "").replace("/", "-") for level in used]
        location = found.location(place, "/".join(parts).strip("/") or DEFAULT_LOCATION)
        if "" in parts:
            missing = used[parts.index("")]
            text = f"{name} lacks the label {missing}, and is taken to be in {location}"
            found.warn("nodes that lack a label", place, text)
        if _HOST_NAME in labels:
            addresses.append(labels[_HOST_NAME])
        found.add(place, name, location, [*filter(is_host, addresses)])
