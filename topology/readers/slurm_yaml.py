"""Slurm's topology.yaml, which may hold several topologies."""

from typing import Any

from rackbank.topology.readers.findings import Findings
from rackbank.topology.readers.switches import Switch, block_sizes, place_blocks, place_tree
from rackbank.topology.text.inputs import BadInput, listed, quoted, suggestion
from rackbank.topology.text.structured import list_at, value_at

_GROUPS = ("block", "blocks", "block"), ("ring", "rings", "ring"), ("torus3d", "toruses", "name")
"""For each topology type but the tree: its key, the key of its list, and the key of an item's name.
"""


def recognises(documents: list[Any]) -> bool:
    return any(value_at(item, "topology") for item in _topologies(documents))


def read(documents: list[Any], builder: Findings, select: str | None) -> None:
    """Reads a topology.yaml, which may hold several topologies. `select` names the one to use."""
    chosen = _choose_topology(
        [item for item in _topologies(documents) if isinstance(item, dict)], builder, select
    )
    if switches := list_at(chosen, "tree", "switches"):
        place_tree([_yaml_switch(each, "switch", builder) for each in switches], builder)
        return
    for kind, plural, name_key in _GROUPS:
        if groups := list_at(chosen, kind, plural):
            if kind == "torus3d":
                builder.warn(
                    "", _yaml_line(chosen), "each torus counts as one rack, whatever its shape"
                )
            sizes_text = _yaml_text(value_at(chosen, kind, "block_sizes"), chosen, builder)
            sizes = block_sizes(
                _yaml_line(chosen), sizes_text.split(",") if sizes_text else [], builder
            )
            place_blocks([_yaml_switch(each, name_key, builder) for each in groups], sizes, builder)
            return
    name = quoted(_topology_name(chosen))
    raise builder.fault(
        _yaml_line(chosen),
        f"topology {name} is flat or empty, and so names no node; select another",
    )


def _choose_topology(items: list[Any], builder: Findings, select: str | None) -> Any:
    names = [_topology_name(item) for item in items]
    if select is not None:
        if select not in names:
            raise BadInput(f"{builder.source} has no {quoted(select)}; {suggestion(select, names)}")
        return items[names.index(select)]
    chosen = next(filter(_is_default, items), items[0])
    if others := [name for name in names if name != _topology_name(chosen)]:
        builder.warn(
            "",
            _yaml_line(chosen),
            f"{_topology_name(chosen)} is read, and {listed(others)} left out",
        )
    return chosen


def _is_default(item: Any) -> bool:
    value = value_at(item, "cluster_default")
    return _is_scalar(value) and str(value).lower() in ("true", "yes", "on", "1")


def _yaml_switch(table: Any, name_key: str, builder: Findings) -> Switch:
    for key in table if isinstance(table, dict) and name_key != "name" else ():
        if key.lower() not in (known := (name_key, "nodes", "children")):
            text = f"{quoted(key)} is left out; {suggestion(key, known)}"
            builder.warn("unknown keys", _yaml_line(table), text)
    sections = [table, *list_at(table, "regions")]
    nodes = ",".join(
        filter(None, (_yaml_text(value_at(h, "nodes"), table, builder) for h in sections))
    )
    name, children = (
        _yaml_text(value_at(table, key), table, builder) for key in (name_key, "children")
    )
    return Switch(_yaml_line(table), name, nodes, children)


def _yaml_text(value: Any, table: Any, builder: Findings) -> str:
    """A scalar as text, or a list of scalars joined by commas."""
    parts = value if isinstance(value, list) else [value or ""]
    if not all(map(_is_scalar, parts)):
        raise builder.fault(_yaml_line(table), "a name or hostlist is not text; write it as n[1-4]")
    return ",".join(map(str, parts))


def _topologies(documents: list[Any]) -> list[Any]:
    return [item for each in documents for item in (each if isinstance(each, list) else [each])]


def _topology_name(item: Any) -> str:
    name = value_at(item, "topology")
    return str(name) if _is_scalar(name) else ""


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int)


def _yaml_line(table: Any) -> int:
    return getattr(table, "line", 1)
