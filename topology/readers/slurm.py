"""Reads Slurm's topology.conf and topology.yaml, and turns their switches into locations.

Slurm describes a graph, since a fat tree gives each switch several parents. Parents at the same
height that share a child are alternative paths through one layer, so they are merged into one
switch. A single top switch is the cluster itself, `/`. Several top switches go under `/`.
"""

import graphlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbank.common.errors import SUGGESTION_CANDIDATES_MAX, BadInput, listed, quoted, suggestion
from rackbank.common.structured import list_at, value_at
from rackbank.common.text import FilePosition, read_text
from rackbank.topology.location import natural_sort_key
from rackbank.topology.readers.builder import TopologyBuilder

_BLOCK_SIZE = re.compile(r"0{0,9}\d{1,9}")
_EMPTY = ("", "(null)", "null", "~")
INCLUDES_MAX = 200
_INCLUDED_BYTES_MAX = 16 * 1024 * 1024
_NAME_KEYS = ("switchname", "blockname", "ringname")
_KEYS = (*_NAME_KEYS, "nodes", "switches", "blocksizes")
_IGNORED_KEYS = (
    *("linkspeed", "level", "ringindex", "ringsize"),
    *("blockindex", "blocksize", "aggregatedblock"),
)
_KEY = re.compile(r"(?:^|(?<=[\s;,]))([A-Za-z]++)[ \t]*+=")
_INCLUDE = re.compile(r"include\s+(\S.*)", re.I)

_GROUPS = ("block", "blocks", "block"), ("ring", "rings", "ring"), ("torus3d", "toruses", "name")
"""For each topology type but the tree: the keys of the type, its list, and an item's name."""


@dataclass(slots=True, eq=False)
class _Switch:
    """A switch as a Slurm file defines it, or a block or a ring, which has only nodes."""

    where: FilePosition
    name: str
    nodes: str = ""
    switches: str = ""
    """`nodes` and `switches` are hostlists, as written."""
    children: list["_Switch"] = field(default_factory=list)
    parents: list["_Switch"] = field(default_factory=list)
    above: "_Switch | None" = None
    """The one parent that is kept, once its `parents` have been merged."""
    height: int = 0
    merged_into: "_Switch | None" = None
    """The switch that this one was merged into, because they share a child."""

    def representative(self) -> "_Switch":
        """The switch that stands for all those merged with this one, as in union-find."""
        switch = self
        while switch.merged_into:
            # Path compression: skip a link, so that the next search is shorter.
            switch.merged_into = switch.merged_into.merged_into or switch.merged_into
            switch = switch.merged_into
        return switch


def _add_tree(switches: list[_Switch], builder: TopologyBuilder) -> None:
    """Adds each node at the path of switches above it."""
    by_height = _sort_by_height(_link_children(switches, builder), builder)
    _choose_parents(by_height, builder)
    attachments: dict[str, list[tuple[_Switch, str]]] = {}
    for switch in by_height:
        for node in _expand(switch, switch.nodes, builder):
            # `scontrol show topology` lists a node again under each switch above its own.
            if not (switch.children and node.lower() in attachments):
                attachments.setdefault(node.lower(), []).append((switch, node))
    # The switches of a second network, whose nodes all have a first switch, are ignored here.
    used = {each[0][0].representative() for each in attachments.values()}
    tops = {_path_from_top(switch, builder)[0] for switch in used}
    if len(tops) > 1:
        first, *_ = names = sorted(tops, key=lambda top: natural_sort_key(top.name))
        text = f"no switch joins {listed([top.name for top in names])}; they are put under one"
        builder.warn("several roots", first.where, text)
    locations: dict[_Switch, str] = {}
    for switch, node in (attachment for each in attachments.values() for attachment in each):
        if switch not in locations:
            chain = _path_from_top(switch.representative(), builder)
            if tops == {chain[0]} and chain[0].children:
                del chain[0]  # The only top switch is the cluster itself.
            locations[switch] = _location(switch, [each.name for each in chain], builder)
        builder.add_host(switch.where, node, locations[switch], keep="first")


def _add_blocks(blocks: list[_Switch], sizes: list[int], builder: TopologyBuilder) -> None:
    """Adds each block as a rack. Each size but the smallest groups adjacent blocks in a level."""
    blocks = list(_by_name(blocks, builder).values())
    counts = sorted({size // min(sizes) for size in sizes} - {1}, reverse=True)
    for index, block in enumerate(blocks):
        groups = [(index - index % n, index - index % n + n) for n in counts if n < len(blocks)]
        ends = ((blocks[first], blocks[min(end, len(blocks)) - 1]) for first, end in groups)
        parts = [*(f"{first.name}~{last.name}" for first, last in ends), block.name]
        location = _location(block, parts, builder)
        for node in _expand(block, block.nodes, builder):
            builder.add_host(block.where, node, location, keep="first")


def _location(switch: _Switch, parts: list[str], builder: TopologyBuilder) -> str:
    path = "/" + "/".join(part.replace("/", "-") for part in parts)
    return builder.parse_location(switch.where, path)


def _block_sizes(where: FilePosition, sizes: list[str], builder: TopologyBuilder) -> list[int]:
    if not all(_BLOCK_SIZE.fullmatch(size.strip()) and int(size.strip()) for size in sizes):
        raise builder.error(where, f"block sizes {quoted(sizes)} won't do; write them as 8,16,32")
    return [int(size.strip()) for size in sizes]


def _expand(switch: _Switch, hostlist: str, builder: TopologyBuilder) -> list[str]:
    return [] if hostlist.strip() in _EMPTY else builder.expand_hostlist(switch.where, hostlist)


def _by_name(switches: list[_Switch], builder: TopologyBuilder) -> dict[str, _Switch]:
    named: dict[str, _Switch] = {}
    for switch in switches:
        if not switch.name.strip():
            raise builder.error(switch.where, "the name is missing; give one")
        builder.count_hosts(switch.where, f"{switch.nodes},{switch.switches}")
        first = named.setdefault(switch.name, switch)
        if (first.nodes, first.switches) != (switch.nodes, switch.switches):
            message = f"{quoted(switch.name)} is defined twice; define it once"
            raise builder.error(switch.where, message)
    return named


def _link_children(switches: list[_Switch], builder: TopologyBuilder) -> list[_Switch]:
    named = _by_name(switches, builder)
    in_lower_case = {name.lower(): switch for name, switch in named.items()}
    for switch in named.values():
        for name in dict.fromkeys(_expand(switch, switch.switches, builder)):
            if (child := named.get(name) or in_lower_case.get(name.lower())) is None:
                remedy = suggestion(name, list(named)[:SUGGESTION_CANDIDATES_MAX])
                raise builder.error(switch.where, f"switch {quoted(name)} is not defined; {remedy}")
            switch.children.append(child)
            child.parents.append(switch)
    return list(named.values())


def _sort_by_height(switches: list[_Switch], builder: TopologyBuilder) -> list[_Switch]:
    """Sets each switch's height, and sorts by height and then by the order in the file."""
    try:
        for switch in graphlib.TopologicalSorter({s: s.children for s in switches}).static_order():
            switch.height = max((child.height + 1 for child in switch.children), default=0)
    except graphlib.CycleError as error:
        cycle: list[_Switch] = error.args[1][::-1]
        names = " > ".join(switch.name for switch in cycle[:12])
        raise builder.error(cycle[-2].where, f"switches form a cycle, {names}; break it") from None
    return sorted(switches, key=lambda switch: switch.height)


def _choose_parents(by_height: list[_Switch], builder: TopologyBuilder) -> None:
    """Gives each switch one parent, merging its parents where it has several."""
    layers: dict[int, list[_Switch]] = {}
    for switch in by_height:
        layers.setdefault(switch.height, []).append(switch)
    for layer in layers.values():
        merged: dict[_Switch, list[_Switch]] = {}
        for switch in layer:
            merged.setdefault(switch.representative(), []).append(switch)
        for switch, group in merged.items():
            if len(group) > 1:
                names = listed([each.name for each in group])
                message = f"{names} share children, and count as one switch"
                builder.warn("merged switches", switch.where, message)
            if above := [parent for each in group for parent in each.parents]:
                switch.above = _merge_parents(switch, above, builder)


def _merge_parents(child: _Switch, above: list[_Switch], builder: TopologyBuilder) -> _Switch:
    """Merges a switch's lowest parents into one, and drops links that skip a level."""
    lowest = min(parent.height for parent in above)
    if higher := [parent for parent in above if parent.height > lowest]:
        text = f"the link from {higher[0].name} to {child.name} skips a level, and is left out"
        builder.warn("links left out", higher[0].where, text)
    distinct = {parent.representative() for parent in above if parent.height == lowest}
    first, *others = sorted(distinct, key=lambda parent: natural_sort_key(parent.name))
    for other in others:
        other.merged_into = first
    return first


def _path_from_top(switch: _Switch, builder: TopologyBuilder) -> list[_Switch]:
    chain = [switch]
    while above := chain[-1].above:
        chain.append(above.representative())
        if len(chain) > 64:
            raise builder.error(switch.where, "too many levels of switches; leave some out")
    return chain[::-1]


def read_topology_conf(text: str, file: Path, builder: TopologyBuilder) -> None:
    """Reads a topology.conf with the files that it includes, or `scontrol show topology`."""
    records: dict[str, list[_Switch]] = {name: [] for name in _NAME_KEYS}
    sizes: list[int] = []
    for where, line in _conf_lines(text, file, builder, [file.resolve()], top=True):
        pairs = _conf_pairs(where, line, builder)
        if "blocksizes" in pairs:
            sizes = _block_sizes(where, pairs["blocksizes"].split(","), builder)
        if "blocksize" in pairs:  # As `scontrol` prints them, one to a line.
            sizes += _block_sizes(where, [pairs["blocksize"]], builder)
        if kind := next((name for name in _NAME_KEYS if name in pairs), None):
            nodes, switches = pairs.get("nodes", ""), pairs.get("switches", "")
            records[kind].append(_Switch(where, pairs[kind], nodes, switches))
        elif pairs.keys() & {"blocksizes", "aggregatedblock"}:
            continue
        elif not any(records.values()) and not pairs.keys() & {"nodes", "switches"}:
            builder.warn("skipped lines", where, f"{quoted(line)} is taken for a title")
        else:
            message = f"{quoted(line)} has no SwitchName or BlockName; give it one"
            raise builder.error(where, message)
    tree, blocks, rings = records.values()
    if sum(map(bool, records.values())) > 1:
        later = blocks or rings if tree else rings
        raise builder.error(later[0].where, "switches, blocks and rings are mixed; keep one kind")
    if tree:
        _add_tree(tree, builder)
    else:
        _add_blocks(blocks or rings, sizes, builder)


def _conf_pairs(where: FilePosition, line: str, builder: TopologyBuilder) -> dict[str, str]:
    """A line's keys and values. A value runs to the next key, as hostlists may have spaces."""
    pieces = _KEY.split(line)
    is_record = any(key.lower() in _NAME_KEYS for key in pieces[1::2])
    pairs: dict[str, str] = {}
    for spelling, value in zip(pieces[1::2], pieces[2::2], strict=True):
        key = spelling.lower()
        if key in pairs:
            message = f"{spelling} is given twice; start a new line, or give it once"
            raise builder.error(where, message)
        value = value.strip(" \t;,")
        pairs[key] = value.strip("\"'").replace(";", ",")
        if is_record and key not in (*_KEYS, *_IGNORED_KEYS):
            raise builder.error(where, f"unknown key {quoted(spelling)}; {suggestion(key, _KEYS)}")
        if is_record and value[:1] != '"' and re.search(r"[^\s,;]\s+[^\s,;]", value):
            message = f"{quoted(value)} has a blank in it; use commas between names"
            raise builder.error(where, message)
    return pairs


def _conf_lines(
    text: str, file: Path, builder: TopologyBuilder, opened: list[Path], *, top: bool = False
) -> Iterator[tuple[FilePosition, str]]:
    """The logical lines: without comments, with continuations joined and includes expanded."""
    pending: list[str] = []
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = raw.partition("#")[0].partition(" ; ")[0].rstrip()
        pending.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        first, line, pending = number - len(pending) + 1, "".join(pending).strip(" \t;,"), []
        where: FilePosition = first if top else f"{file.name}, line {first}"
        if included := _INCLUDE.fullmatch(line):
            yield from _included_lines(file.parent / included[1].strip('"'), where, builder, opened)
        elif line:
            yield where, line.strip('"') if line.startswith('"') else line


def _included_lines(
    file: Path, where: FilePosition, builder: TopologyBuilder, opened: list[Path]
) -> Iterator[tuple[FilePosition, str]]:
    if file.resolve() in opened or len(opened) > INCLUDES_MAX:
        raise builder.error(where, f"{file.name} is included twice, or is one file too many")
    opened.append(file.resolve())
    with builder.at(where):
        text = read_text(file, _INCLUDED_BYTES_MAX)
    return _conf_lines(text, file, builder, opened)


def is_topology_yaml(documents: list[Any]) -> bool:
    return any(value_at(item, "topology") for item in _topologies(documents))


def read_topology_yaml(documents: list[Any], builder: TopologyBuilder, select: str | None) -> None:
    """Reads a topology.yaml, which may hold several topologies. `select` names the one to use."""
    chosen = _choose_topology(documents, builder, select)
    line = _yaml_line(chosen)
    if switches := list_at(chosen, "tree", "switches"):
        _add_tree([_yaml_switch(each, "switch", builder) for each in switches], builder)
        return
    for kind, plural, name_key in _GROUPS:
        if groups := list_at(chosen, kind, plural):
            if kind == "torus3d":
                builder.warn("", line, "each torus counts as one rack, whatever its shape")
            text = _yaml_text(value_at(chosen, kind, "block_sizes"), chosen, builder)
            sizes = _block_sizes(line, text.split(",") if text else [], builder)
            _add_blocks([_yaml_switch(each, name_key, builder) for each in groups], sizes, builder)
            return
    name = quoted(_topology_name(chosen))
    message = f"topology {name} is flat or empty, and so names no node; select another"
    raise builder.error(line, message)


def _choose_topology(documents: list[Any], builder: TopologyBuilder, select: str | None) -> Any:
    items = [item for item in _topologies(documents) if isinstance(item, dict)]
    names = [_topology_name(item) for item in items]
    if select is not None:
        if select not in names:
            raise BadInput(f"{builder.source} has no {quoted(select)}; {suggestion(select, names)}")
        return items[names.index(select)]
    chosen = next(filter(_is_default, items), items[0])
    if others := [name for name in names if name != _topology_name(chosen)]:
        message = f"{_topology_name(chosen)} is read, and {listed(others)} left out"
        builder.warn("", _yaml_line(chosen), message)
    return chosen


def _is_default(item: Any) -> bool:
    value = value_at(item, "cluster_default")
    return isinstance(value, str | int) and str(value).lower() in ("true", "yes", "on", "1")


def _yaml_switch(table: Any, name_key: str, builder: TopologyBuilder) -> _Switch:
    for key in table if isinstance(table, dict) and name_key != "name" else ():
        if key.lower() not in (known := (name_key, "nodes", "children")):
            text = f"{quoted(key)} is left out; {suggestion(key, known)}"
            builder.warn("unknown keys", _yaml_line(table), text)

    def text_at(section: Any, key: str) -> str:
        return _yaml_text(value_at(section, key), table, builder)

    hostlists = [text_at(section, "nodes") for section in (table, *list_at(table, "regions"))]
    nodes = ",".join(filter(None, hostlists))
    return _Switch(_yaml_line(table), text_at(table, name_key), nodes, text_at(table, "children"))


def _yaml_text(value: Any, table: Any, builder: TopologyBuilder) -> str:
    """A scalar as text, or a list of scalars joined by commas."""
    parts = value if isinstance(value, list) else [value or ""]
    if not all(isinstance(part, str | int) for part in parts):
        raise builder.error(_yaml_line(table), "a name or hostlist is not text; write it as n[1-4]")
    return ",".join(map(str, parts))


def _topologies(documents: list[Any]) -> list[Any]:
    return [item for each in documents for item in (each if isinstance(each, list) else [each])]


def _topology_name(item: Any) -> str:
    name = value_at(item, "topology")
    return str(name) if isinstance(name, str | int) else ""


def _yaml_line(table: Any) -> int:
    return getattr(table, "line", 1)
