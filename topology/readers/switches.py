"""Slurm's switches and blocks, whichever file they came from, as locations.

A topology.conf is a graph: a fat tree gives each switch several parents. Parents at one height that
share a child are the ways through one layer, and count as one switch. A single top switch is the
cluster itself, `/`; several hang from it.
"""

import graphlib
import re
from dataclasses import dataclass, field

from rackbank.topology.location import natural_order
from rackbank.topology.readers.findings import Findings
from rackbank.topology.text.inputs import SUGGESTED_FROM_MAX, listed, quoted, suggestion
from rackbank.topology.text.remarks import Place

_BLOCK_SIZE = re.compile(r"0{0,9}\d{1,9}")
_EMPTY = ("", "(null)", "null", "~")


@dataclass(slots=True, eq=False)
class Switch:
    """A switch as a Slurm file defines it, or a block or a ring, which has only nodes."""

    place: Place
    name: str
    nodes: str = ""
    switches: str = ""
    """`nodes` and `switches` are hostlists, as written."""
    children: list["Switch"] = field(default_factory=list)
    parents: list["Switch"] = field(default_factory=list)
    height: int = 0
    twin: "Switch | None" = None
    """The switch that this one was merged into, because they share a child."""

    def standing_for(self) -> "Switch":
        """The switch that stands for all those merged with this one, as in union-find."""
        switch = self
        while switch.twin:
            switch.twin = switch.twin.twin or switch.twin  # Path compression.
            switch = switch.twin
        return switch


def place_tree(switches: list[Switch], builder: Findings) -> None:
    """Adds each node at the path of switches above it."""
    by_height = _sort_by_height(_link_children(switches, builder), builder)
    parents = _single_parents(by_height, builder)
    attachments: dict[str, list[tuple[Switch, str]]] = {}
    for switch in by_height:
        for node in _expand(switch, switch.nodes, builder):
            # `scontrol show topology` lists a node again under each switch above its own.
            if not (switch.children and node.lower() in attachments):
                attachments.setdefault(node.lower(), []).append((switch, node))
    # A second rail's switches, whose nodes all have another, don't make a second top.
    used = {each[0][0].standing_for() for each in attachments.values()}
    tops = {_path_from_top(switch, parents, builder)[0] for switch in used}
    if len(tops) > 1:
        first, *_ = names = sorted(tops, key=lambda top: natural_order(top.name))
        text = f"no switch joins {listed([top.name for top in names])}; they are put under one"
        builder.warn("several roots", first.place, text)
    locations: dict[Switch, str] = {}
    for switch, node in (attachment for each in attachments.values() for attachment in each):
        if switch not in locations:
            chain = _path_from_top(switch.standing_for(), parents, builder)
            parts = (
                chain[1:] if chain[0] in tops and len(tops) == 1 and chain[0].children else chain
            )
            path = "/" + "/".join(each.name.replace("/", "-") for each in parts)
            locations[switch] = builder.location(switch.place, path)
        builder.add(switch.place, node, locations[switch], keep="first")


def place_blocks(blocks: list[Switch], sizes: list[int], builder: Findings) -> None:
    """Adds each block as a rack. Each size but the smallest groups adjacent blocks in a level."""
    blocks = list(_by_name(blocks, builder).values())
    counts = sorted({size // min(sizes) for size in sizes} - {1}, reverse=True)
    for index, block in enumerate(blocks):
        groups = [(index - index % n, index - index % n + n) for n in counts if n < len(blocks)]
        ends = ((blocks[first], blocks[min(end, len(blocks)) - 1]) for first, end in groups)
        parts = [*(f"{first.name}~{last.name}" for first, last in ends), block.name]
        location = builder.location(block.place, "/".join(p.replace("/", "-") for p in parts))
        for node in _expand(block, block.nodes, builder):
            builder.add(block.place, node, location, keep="first")


def block_sizes(position: Place, sizes: list[str], builder: Findings) -> list[int]:
    if not all(_BLOCK_SIZE.fullmatch(size.strip()) and int(size.strip()) for size in sizes):
        raise builder.fault(
            position, f"block sizes {quoted(sizes)} won't do; write them as 8,16,32"
        )
    return [int(size.strip()) for size in sizes]


def _expand(switch: Switch, hostlist: str, builder: Findings) -> list[str]:
    return [] if hostlist.strip() in _EMPTY else builder.expand(switch.place, hostlist)


def _by_name(switches: list[Switch], builder: Findings) -> dict[str, Switch]:
    named: dict[str, Switch] = {}
    for switch in switches:
        if not switch.name.strip():
            raise builder.fault(switch.place, "the name is missing; give one")
        builder.count(switch.place, f"{switch.nodes},{switch.switches}")
        first = named.setdefault(switch.name, switch)
        if (first.nodes, first.switches) != (switch.nodes, switch.switches):
            raise builder.fault(
                switch.place, f"{quoted(switch.name)} is defined twice; define it once"
            )
    return named


def _link_children(switches: list[Switch], builder: Findings) -> list[Switch]:
    named = _by_name(switches, builder)
    in_lower_case = {name.lower(): switch for name, switch in named.items()}
    for switch in named.values():
        for name in dict.fromkeys(_expand(switch, switch.switches, builder)):
            if (child := named.get(name) or in_lower_case.get(name.lower())) is None:
                remedy = suggestion(name, list(named)[:SUGGESTED_FROM_MAX])
                raise builder.fault(switch.place, f"switch {quoted(name)} is not defined; {remedy}")
            switch.children.append(child)
            child.parents.append(switch)
    return list(named.values())


def _sort_by_height(switches: list[Switch], builder: Findings) -> list[Switch]:
    """Sets each switch's height, and sorts by height and then by the order in the file."""
    try:
        for switch in graphlib.TopologicalSorter({s: s.children for s in switches}).static_order():
            switch.height = max((child.height + 1 for child in switch.children), default=0)
    except graphlib.CycleError as error:
        cycle: list[Switch] = error.args[1][::-1]
        names = " > ".join(switch.name for switch in cycle[:12])
        raise builder.fault(cycle[-2].place, f"switches form a cycle, {names}; break it") from None
    return sorted(switches, key=lambda switch: switch.height)


def _single_parents(by_height: list[Switch], builder: Findings) -> dict[Switch, Switch]:
    """Gives each switch one parent, merging its parents where it has several."""
    parents: dict[Switch, Switch] = {}
    layers: dict[int, list[Switch]] = {}
    for switch in by_height:
        layers.setdefault(switch.height, []).append(switch)
    for layer in layers.values():
        merged: dict[Switch, list[Switch]] = {}
        for switch in layer:
            merged.setdefault(switch.standing_for(), []).append(switch)
        for switch, group in merged.items():
            if len(group) > 1:
                names = listed([each.name for each in group])
                builder.warn(
                    "merged switches",
                    switch.place,
                    f"{names} share children, and count as one switch",
                )
            if above := [parent for each in group for parent in each.parents]:
                parents[switch] = _merge_parents(switch, above, builder)
    return parents


def _merge_parents(child: Switch, above: list[Switch], builder: Findings) -> Switch:
    """Merges a switch's lowest parents into one, and drops links that skip a level."""
    lowest = min(parent.height for parent in above)
    if higher := [parent for parent in above if parent.height > lowest]:
        text = f"the link from {higher[0].name} to {child.name} skips a level, and is left out"
        builder.warn("links left out", higher[0].place, text)
    distinct = {parent.standing_for() for parent in above if parent.height == lowest}
    first, *others = sorted(distinct, key=lambda parent: natural_order(parent.name))
    for other in others:
        other.twin = first
    return first


def _path_from_top(
    switch: Switch, parents: dict[Switch, Switch], builder: Findings
) -> list[Switch]:
    chain = [switch]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]].standing_for())
        if len(chain) > 64:
            raise builder.fault(switch.place, "too many levels of switches; leave some out")
    return chain[::-1]
