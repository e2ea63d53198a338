"""The implementation of plain `explain`, which answers "why am I slow?" for the caller.

It puts together the local agent's answers: the caller's class, that class's explanation, and this
node's mode, shares and users.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from rackbank.agents.network.local_client import ask
from rackbank.common.aliases import Json
from rackbank.common.amounts import format_cpus
from rackbank.common.errors import RackbankError
from rackbank.common.sizes import format_size

NAMED_MAX = 5
BUSY_CPUS_MIN = 0.01
SHORT_PART = 0.1
"""A class that lacks less of what it wants isn't held back. One period's figures vary as much."""
NEAR_MEMORY_PART = 0.8
_NO_CLASS: Json = {"name": None, "limit": "none", "losses": {}}
_NO_CLASS |= {"target": 0.0, "usage": 0.0, "demand": 0.0}


def explain_own(folder: Path) -> Json:
    """Returns what `rackbank explain --json` prints."""
    caller = ask(folder, "FindOwnClass", node=True)
    ask_agent = partial(ask, folder, member=caller["node"])
    members = ask_agent("GetStatus")["members"]
    member = next(each for each in members if each["name"] == caller["node"])
    caller["mode"] = "released" if member["released"] else member["mode"]
    name = caller["class"]
    if not name and (instances := caller["instances"]):
        demand = {each["name"]: each["demand"] for each in ask_agent("GetShares")["classes"]}
        name = max(instances, key=lambda each: demand.get(each, 0.0))
    found = ask_agent("Explain", service_class=name) if name else _NO_CLASS
    try:
        classes = ask_agent("GetShares", of=caller["node"])["classes"]
        users = ask_agent("GetUsers", of=caller["node"])["users"]
    except RackbankError:  # This member has no CPUs, or has just joined.
        classes, users = [], []
    return describe(caller, found, classes, users)


def describe(caller: Json, found: Json, classes: Sequence[Json], users: Sequence[Json]) -> Json:
    """`found` explains the caller's class. `classes` and `users` are those of the caller's node."""
    name, node = found["name"], caller["node"]
    own = next((each for each in classes if each["name"] == name), _NO_CLASS)
    here = {key: own[key] for key in ("target", "usage", "demand")}
    leaves = _busiest([each for each in classes if each["leaf"]])
    held = next((each["memory"] for each in users if each["name"] == caller["user"]), None)
    limits = caller["memory_limits"].get(name, []) if _is_enforcing(caller) else []
    lines = [
        *_describe_class(caller, name),
        *(_describe_cpu(caller, found, here) if name else ()),
        *_describe_memory(limits, held, node),
        *_describe_others(node, leaves, _busiest(users)),
    ]
    return found | {
        "text": "\n".join(line.replace("\n", " ") for line in lines),  # A name may have one.
        "in_class": bool(caller["class"]),
        "node": {"name": node, **here},
        "memory": {"held": held, "limits": limits},
        "busiest": {"classes": leaves, "users": _busiest(users)},
    }


def _busiest(entries: Sequence[Json]) -> list[Json]:
    busy = [each for each in entries if each["usage"] >= BUSY_CPUS_MIN]
    return sorted(busy, key=lambda each: -each["usage"])[:NAMED_MAX]


def _is_enforcing(caller: Json) -> bool:
    return caller["mode"] not in ("observe", "released")


def _is_short(figures: Json) -> bool:
    lack = figures["demand"] - figures["usage"]
    return bool(lack > max(SHORT_PART * figures["demand"], BUSY_CPUS_MIN))


def _describe_class(caller: Json, name: str | None) -> Iterator[str]:
    if caller["class"]:
        yield f"You are in class {name} on {caller['node']}."
        return
    yield f"You are in no class on {caller['node']}, so no share or cap applies to this shell."
    if name:
        yield f"Your jobs, and what you start with `rackbank exec`, can run in class {name}."


def _describe_cpu(caller: Json, found: Json, here: Json) -> Iterator[str]:
    name, node, limit = found["name"], caller["node"], found["limit"]
    usage, demand = format_cpus(found["usage"]), format_cpus(found["demand"])
    gets = f"{name} gets {usage} CPUs of about {demand} that it wants"
    is_short = _is_short(found) or _is_short(here)
    notes = found.get("notes", [])
    if is_short and not _is_enforcing(caller):
        yield f"rackbank isn't holding you back, as it enforces nothing on {node}. {gets}."
    elif limit in ("max", "past_use") or (is_short and limit in ("node_min", "unmanaged")):
        yield f"You are held back. {found['text']}"
        notes = []
    elif is_short and limit == "placement":
        yield f"The nodes that you use are crowded. {found['text']}"
        notes = []
    elif found.get("state") in ("short", "capped"):
        yield f"You are held back. {found['text']}"
        notes = []
    elif is_short:
        yield f"You are sharing the CPUs with others who want them too. {gets}."
    elif found["demand"] >= BUSY_CPUS_MIN:
        yield f"You aren't held back. {name} gets {usage} CPUs, about all that it can use."
    elif found.get("running") or found.get("waiting"):
        counts = f"{found['running']:,} running and {found['waiting']:,} waiting to start"
        yield f"{name} uses no CPU just now. Of its tasks and leases, it has {counts}."
    else:
        yield f"You aren't held back. {name} is idle."
    yield from notes
    if found.get("state") == "hogging":
        yield f"{name} is hogging: it takes far more than its share, while others have work."
    if found["demand"] - here["demand"] > max(SHORT_PART * found["demand"], BUSY_CPUS_MIN):
        usage, demand = format_cpus(here["usage"]), format_cpus(here["demand"])
        yield f"That is across the cluster. On {node}, it gets {usage} CPUs and wants {demand}."


def _describe_memory(limits: Sequence[Json], held: int | None, node: str) -> Iterator[str]:
    for each in limits:
        holds = f"{each['class']} may hold {format_size(each['size'])} of memory on {node}"
        yield f"{holds}; above that, one of its processes is killed."
    if limits and held:
        is_near = held > NEAR_MEMORY_PART * min(each["size"] for each in limits)
        effect = " So little is left for caching files, which can slow you." if is_near else ""
        yield f"Your processes here hold {format_size(held)}.{effect}"


def _describe_others(node: str, classes: Sequence[Json], users: Sequence[Json]) -> Iterator[str]:
    def entry(each: Json) -> str:
        program = "".join(f" ({first['command']})" for first in each.get("programs", [])[:1])
        return f"{each['name']} {format_cpus(each['usage'])}{program}"

    if users:
        yield f"CPUs in use on {node}, by user: {', '.join(map(entry, users))}."
    # Where each user has a class, the two lists would say the same.
    if {each["name"] for each in classes} - {each["class"] for each in users}:
        yield f"CPUs in use on {node}, by class: {', '.join(map(entry, classes))}."
