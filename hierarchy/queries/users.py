"""Who is running what: gathers the nodes' processes by user, for `rackbank top --by user`.

Each node samples its own processes, and withholds the commands that its /proc would hide from the
caller. So no other member ever holds what the caller may not see.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter

from rackbank.common.errors import quoted
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.queries.totals import offload_if_large
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.local import GetUsers, LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.messages import Cpus, MemberInfo
from rackbank.hierarchy.wire.requests import GONE, NodeQuery, NodeReply
from rackbank.topology.location import domains, natural_sort_key

TOPIC = "processes"
NODES_MAX = 1000
NODES_AT_ONCE = 64
ROWS_PER_NODE_MAX = 2000
COMMANDS_MAX = 10
PROGRAMS_MAX = 5
NAME_CHARS_MAX = 255
CONTAINERS = "(containers)"
"""Stands for a user, for the processes of containers that are no user's."""

_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True, slots=True)
class Viewer:
    """The user to whom processes will be shown. Without a uid, a caller with no account."""

    uid: int | None = None
    gids: tuple[int, ...] = ()
    """The primary group comes first."""


@dataclass(frozen=True, slots=True)
class ProcessQuery:
    """The text of a `NodeQuery` about processes."""

    viewer: Viewer = Viewer()
    classes: tuple[str, ...] = ()
    """Asks to leave out the processes that aren't in or beneath these classes."""


@dataclass(frozen=True, slots=True)
class ProcessUse:
    """One process's CPUs and memory. A row without a command sums the hidden processes' CPUs."""

    command: str | None = None
    pid: int | None = None
    usage: Cpus = 0.0
    memory: int | None = None


@dataclass(frozen=True, slots=True)
class UserWork:
    """One user's processes in one class, on one node."""

    uid: int | None = None
    """None for containers."""
    name: Annotated[str, Field(max_length=NAME_CHARS_MAX)] = ""
    service_class: str | None = None
    usage: Cpus = 0.0
    memory: int = 0
    processes: int = 0
    commands: tuple[ProcessUse, ...] = ()
    programs: dict[str, tuple[int, Cpus]] = field(default_factory=dict)
    """For the busiest programs, by name: how many processes are busy, and their usage."""


QUERIES, ROWS = TypeAdapter(ProcessQuery), TypeAdapter(list[UserWork])
WorkOnNode = tuple[str, UserWork]


def ask_machines(
    members: Sequence[MemberInfo], query: NodeQuery, replies: TypeAdapter[_Parsed]
) -> Coroutine[dict[str, _Parsed]]:
    """Puts a query to each member's machine. Returns the valid replies, by member name."""
    parsed = {}
    for first in range(0, len(members), NODES_AT_ONCE):
        asked = members[first : first + NODES_AT_ONCE]
        answers = yield [Call(member.address, query) for member in asked]
        for member, answer in zip(asked, answers, strict=True):
            try:
                if isinstance(answer, NodeReply):
                    parsed[member.name] = replies.validate_json(answer.json)
            except ValueError:
                continue
    return parsed


def sample_nodes(
    nodes: Sequence[MemberInfo], query: ProcessQuery
) -> Coroutine[dict[str, list[UserWork]]]:
    return ask_machines(nodes, NodeQuery(TOPIC, QUERIES.dump_json(query).decode()), ROWS)


def get_users(view: TreeView, request: GetUsers) -> LocalCoroutine:
    """Each user's usage, memory and busiest processes, the busiest user first."""
    found, of = (yield from walk_tree(view)), request.of
    within = [e for e in found.members() if of in (e.member.name, *domains(e.member.location))]
    if not within:
        kind = "domain" if of.startswith("/") else "member"
        return ErrorReply(f"there is no {kind} {quoted(of)}; see `rackbank status`", True)
    nodes = [e.member for e in within if e.state not in GONE and not e.member.manager_only]
    if len(nodes) > NODES_MAX:
        problem = f"{quoted(of)} has {len(nodes):,} nodes, and the limit is {NODES_MAX:,}"
        return ErrorReply(f"{problem}; name a smaller domain", True)
    by_node = yield from sample_nodes(nodes, ProcessQuery(Viewer(request.uid, request.gids)))
    rows = sum(map(len, by_node.values()))
    return (yield from offload_if_large(rows, _users_table, of, nodes, by_node))


def _users_table(
    of: str, nodes: Sequence[MemberInfo], by_node: dict[str, list[UserWork]]
) -> LocalReply:
    work = [(node, row) for node, rows in by_node.items() for row in rows]
    users = sorted(by_user(work).items(), key=_load_of, reverse=True)
    silent = sorted({each.name for each in nodes} - by_node.keys(), key=natural_sort_key)
    return LocalReply(
        {
            "of": of,
            "cpus": float(f"{sum(each.cpus for each in nodes if each.name in by_node):.6g}"),
            "users": [_user_as_json(*each) for each in users],
            "unanswered": silent,
        }
    )


def by_user(work: Sequence[WorkOnNode]) -> dict[str, list[WorkOnNode]]:
    """Groups work by its user's name. A node whose directory is silent gives only the uid."""
    names = {row.uid: row.name for _, row in work if row.name}
    grouped = defaultdict(list)
    for node, row in work:
        name = CONTAINERS if row.uid is None else row.name or names.get(row.uid) or f"uid~{row.uid}"
        grouped[name].append((node, row))
    return grouped


def busiest_programs(work: Iterable[WorkOnNode]) -> list[tuple[str, int, float]]:
    """The name, the number of busy processes and the usage of the few busiest programs."""
    counts, usage = Counter[str](), defaultdict[str, float](float)
    for _, row in work:
        for command, (count, cpus) in row.programs.items():
            counts[command] += count
            usage[command] += cpus
    largest = heapq.nlargest(PROGRAMS_MAX, usage, key=usage.__getitem__)
    return [(command, counts[command], round(usage[command], 3)) for command in largest]


def _load_of(user: tuple[str, list[WorkOnNode]]) -> tuple[float, int]:
    return sum(row.usage for _, row in user[1]), sum(row.memory for _, row in user[1])


def _user_as_json(name: str, work: list[WorkOnNode]) -> dict[str, object]:
    work = sorted(work, key=lambda each: (each[1].usage, each[1].memory), reverse=True)
    by_class = defaultdict[str, float](float)
    for _, row in work:
        if row.service_class:
            by_class[row.service_class] = round(by_class[row.service_class] + row.usage, 3)
    every = [(node, each) for node, row in work for each in row.commands]
    commands = heapq.nlargest(COMMANDS_MAX, every, key=lambda e: (e[1].usage, e[1].memory or 0))
    usage, memory = _load_of((name, work))
    return {
        "name": name,
        "class": max(by_class, key=by_class.__getitem__, default=None),
        "usage": round(usage, 3),
        "memory": memory,
        "commands": [
            {"command": e.command, "node": node, "pid": e.pid, "usage": e.usage, "memory": e.memory}
            for node, e in commands
        ],
        "programs": [
            {"command": command, "processes": count, "usage": cpus}
            for command, count, cpus in busiest_programs(work)
        ],
        "classes": dict(by_class),
        "processes": sum(row.processes for _, row in work),
        "nodes": list(dict.fromkeys(node for node, _ in work)),
    }
