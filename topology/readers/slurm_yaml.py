"""Slurm's topology.yaml, which may hold several topologies."""

from typing import Any

from rackbank.topology.readers.findings import Findings
from rackbank.topology.readers.switches import Switch, block_sizes, place_blocks, place_tree
from rackbank.topology.text.inputs import BadInput, listed, quoted, suggestion
from rackbank.topology.text.structured import list_at, value_at

_GROUPS = ("block", "blocks", "block"), ("ring", "rings", "ring"), ("torus3d", "toruses", "name")


def recognises(documents: list[Any]) -> bool:
    return any(value_at(item, "topology") for item in _items(documents))


def read(documents: list[Any], found: Findings, select: str | None) -> None:
    chosen = _choose([item for item in _items(documents) if isinstance(item, dict)], found, select)
    if switches := list_at(chosen, "tree", "switches"):
        place_tree([_switch(each, "switch", found) for each in switches], found)
        return
    for kind, plural, name_key in _GROUPS:
        if groups := list_at(chosen, kind, plural):
            if kind == "torus3d":
                found.warn("", _line(chosen), "each torus counts as one rack, whatever its shape")
            stated = _text(value_at(chosen, kind, "block_sizes"), chosen, found)
            sizes = block_sizes(_line(chosen), stated.split(",") if stated else [], found)
            place_blocks([_switch(each, name_key, found) for each in groups], sizes, found)
            return
    raise found.fault(
        _line(chosen),
        f"topology {quoted(_name(chosen))} is flat or empty, and so names no node; select another",
    )


def _choose(items: list[Any], found: Findings, select: str | None) -> Any:
    names = [_name(item) for item in items]
    if select is not None:
        if select not in names:
            raise BadInput(f"{found.source} has no {quoted(select)}; {suggestion(select, names)}")
        return items[names.index(select)]
    chosen = next(filter(_is_default, items), items[0])
    if others := [name for name in names if name != _name(chosen)]:
        found.warn("", _line(chosen), f"{_name(chosen)} is read, and {listed(others)} left out")
    return chosen


def _is_default(item: Any) -> bool:
    value = value_at(item, "cluster_default")
    return _is_scalar(value) and str(value).lower() in ("true", "yes", "on", "1")


def _switch(table: Any, name_key: str, found: Findings) -> Switch:
    for key in table if isinstance(table, dict) and name_key != "name" else ():
        if key.lower() not in (known := (name_key, "nodes", "children")):
            text = f"{quoted(key)} is left out; {suggestion(key, known)}"
            found.warn("unknown keys", _line(table), text)
    holders = [table, *list_at(table, "regions")]
    nodes = ",".join(filter(None, (_text(value_at(h, "nodes"), table, found) for h in holders)))
    name, children = (_text(value_at(table, key), table, found) for key in (name_key, "children"))
    return Switch(_line(table), name, nodes, children)


def _text(value: Any, table: Any, found: Findings) -> str:
    """Of a scalar, or of a list of them, joined by commas."""
    parts = value if isinstance(value, list) else [value or ""]
    if not all(map(_is_scalar, parts)):
        raise found.fault(_line(table), "a name or hostlist is not text; write it as n[1-4]")
    return ",".join(map(str, parts))


def _items(documents: list[Any]) -> list[Any]:
    return [item for each in documents for item in (each if isinstance(each, list) else [each])]


def _name(item: Any) -> str:
    name = value_at(item, "topology")
    return str(name) if _is_scalar(name) else ""


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int)


def _line(table: Any) -> int:
    return getattr(table, "line", 1)
