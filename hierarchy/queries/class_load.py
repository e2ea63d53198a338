"""Queries about where one class runs: its load on each rack or node, and its processes there.

The managers leave out the other classes, so the cost doesn't grow with the number of classes.
"""

import heapq
from collections.abc import Sequence

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.queries import users
from rackbank.hierarchy.queries.shares import GatheredSubtotals, gather_subtotals, is_within
from rackbank.hierarchy.queries.totals import NO_ROOT, offload_if_large
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.local import GetClassWork, GetLoads, LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import GetSubtotals, ListMembers, MemberList, Subtotal
from rackbank.topology.location import ROOT

NAMED_CLASSES_MAX = 3
SAMPLED_NODES_MAX = 50
"""The most nodes whose processes are read for one class."""
SAMPLED_RACKS_MAX = 8
LISTED_NODES_MAX = 100
COMMANDS_MAX = 20


def get_loads(view: TreeView, request: GetLoads) -> LocalCoroutine:
    """A class's usage and demand, or those of all classes, on each live rack or node."""
    name = request.service_class
    ask = GetSubtotals(request.of, request.by == "node", within=name, largest=NAMED_CLASSES_MAX)
    found = yield from gather_subtotals(view, ask)
    if ROOT in found.unreached:
        return NO_ROOT
    return (yield from offload_if_large(len(found.rows), _loads_table, found, name))


def _loads_table(found: GatheredSubtotals, name: str) -> LocalReply:
    rows = [
        {"name": part.name, "location": location, "members": part.members}
        | {"capacity": round(part.totals.capacity, 3), "busiest": _busiest(part, name)}
        | _load_of(part, name)
        for location, part in found.rows
    ]
    return LocalReply({"rows": rows})


def _load_of(part: Subtotal, name: str) -> dict[str, float]:
    tables = {"usage": part.totals.usage, "demand": part.totals.demand}
    return {
        key: round(sum(cpus for leaf, cpus in table.items() if is_within(leaf, name)), 6)
        for key, table in tables.items()
    }


def _busiest(part: Subtotal, name: str) -> list[dict[str, object]]:
    usage = part.totals.usage
    leaves = (leaf for leaf in usage if usage[leaf] and leaf != name and is_within(leaf, name))
    largest = heapq.nlargest(NAMED_CLASSES_MAX, leaves, key=usage.__getitem__)
    return [{"name": leaf, "usage": round(usage[leaf], 6)} for leaf in largest]


def get_class_work(view: TreeView, request: GetClassWork) -> LocalCoroutine:
    """A class's nodes, memory and busiest processes, as someone with no account may see them."""
    name = request.service_class
    racks = yield from gather_subtotals(view, GetSubtotals(ROOT, within=name, largest=1))
    if ROOT in racks.unreached:
        return NO_ROOT
    is_small = sum(part.members for _, part in racks.rows) <= SAMPLED_NODES_MAX
    demand = {location: _load_of(part, name)["demand"] for location, part in racks.rows}
    busy_racks = sorted(filter(demand.__getitem__, demand), key=lambda rack: -demand[rack])
    loads: dict[str, dict[str, float]] = {}
    locations: dict[str, str] = {}
    for rack in [ROOT] if is_small else busy_racks[:SAMPLED_RACKS_MAX]:
        found = yield from gather_subtotals(view, GetSubtotals(rack, True, within=name, largest=1))
        for location, part in found.rows:
            if (load := _load_of(part, name))["demand"]:
                loads[part.name], locations[part.name] = load, location
    busiest = sorted(loads, key=lambda node: (-loads[node]["usage"], node))
    if is_small:  # Every node is asked, since idle processes hold memory too.
        asked = [each for each in (yield from walk_tree(view)).alive() if not each.manager_only]
    else:
        asked = yield from _find_nodes(view, racks, busiest[:SAMPLED_NODES_MAX], locations)
    by_node = yield from users.sample_nodes(asked, users.ProcessQuery(classes=(name,)))
    locations |= {each.name: each.location for each in asked}
    memory = {node: sum(row.memory for row in rows) for node, rows in by_node.items() if rows}
    nodes = [*dict.fromkeys([*busiest, *sorted(memory, key=lambda node: -memory[node])])]
    rows = [
        {"name": node, "location": locations[node], "memory": memory.get(node)}
        | loads.get(node, {"usage": 0.0, "demand": 0.0})
        for node in nodes[:LISTED_NODES_MAX]
    ]
    is_cut = len(busy_racks) > SAMPLED_RACKS_MAX or len(busiest) > SAMPLED_NODES_MAX
    return LocalReply(
        {
            "nodes": rows,
            "node_count": len(nodes),
            "is_partial": not is_small and is_cut,
            "memory": sum(memory.values()) if by_node else None,
            **_processes([(node, row) for node, work in by_node.items() for row in work]),
            "unanswered": [each.name for each in asked if each.name not in by_node],
        }
    )


def _find_nodes(
    view: TreeView, racks: GatheredSubtotals, names: Sequence[str], locations: dict[str, str]
) -> Coroutine[list[MemberInfo]]:
    """Gets these nodes' addresses from their own managers, which spares a walk of the tree."""
    managers = {domain: part.manager for domain, part in racks.domains.items()}
    managers[ROOT] = view.ancestors.manager(0)
    asked = {locations[name]: managers.get(locations[name]) for name in names}
    replies = yield [Call(to, ListMembers(rack)) for rack, to in asked.items() if to]
    entries = (e for reply in replies if isinstance(reply, MemberList) for e in reply.entries)
    return [each.member for each in entries if each.domain is None and each.member.name in names]


def _processes(work: Sequence[users.WorkOnNode]) -> dict[str, object]:
    every = [
        (process, node, user)
        for user, rows in users.by_user(work).items()
        for node, row in rows
        for process in row.commands
    ]
    busiest = heapq.nlargest(COMMANDS_MAX, every, key=lambda e: (e[0].usage, e[0].memory or 0))
    return {
        "commands": [
            {"command": each.command, "node": node, "pid": each.pid, "user": user}
            | {"usage": each.usage, "memory": each.memory}
            for each, node, user in busiest
        ],
        "programs": [
            {"command": command, "processes": count, "usage": cpus}
            for command, count, cpus in users.busiest_programs(work)
        ],
    }
