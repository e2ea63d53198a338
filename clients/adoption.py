"""The implementation of `adopt plan`, which lists each unit with its class, and of `top --by pod`.

A unit is an existing cgroup, such as a systemd service or a container. Each node's agent scans
its own machine. Where no agent runs, this process does the scan.
"""

import json
from pathlib import Path

from rackbank.agents.adoption.plan import PODS_TOPIC, local_adoption_plan
from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.cluster_folder import POLICY
from rackbank.agents.folders import CONFIGURATION, parse_cgroup_path
from rackbank.agents.network.local_client import ask, is_gone
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, listed, quoted, suggestion
from rackbank.common.text import read_text
from rackbank.hierarchy.queries.users import NODES_MAX
from rackbank.hierarchy.wire.local import QUERIED_NODES_MAX
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, has_match_rules
from rackbank.policy.workloads import POD_KINDS
from rackbank.topology.hostlist import compress_hostlist, expand_hostlist
from rackbank.topology.location import domains

EVERY_NODE = "*"


def adoption_plan(folder: Path, file: Path | None, nodes: str | None, under: str | None) -> Json:
    """Returns what `adopt plan --json` prints. It asks an agent wherever there is one."""
    text = read_text(file) if file else ""
    policy = parse_policy(text, str(file)) if file else None
    query = {"topic": "adoption", "text": text}
    if nodes is not None:
        if under:
            raise BadInput("--under is for this machine alone; leave it out, or --nodes")
        replies = _query_nodes(folder, nodes, query)
    elif under or not (replies := _query_local_agent(folder, query, optional=bool(file))):
        policy = policy or parse_policy(*_current_policy(folder))
        scanner = CgroupScanner.of_this_machine(parse_cgroup_path(under or "/"))
        if not scanner.root.exists():
            raise BadInput(f"--under: there is no cgroup {under}; name another")
        replies = {"": {"json": json.dumps(local_adoption_plan(policy, scanner))}}
    result = _merge_plans(replies)
    if not has_match_rules(policy or parse_policy(*_current_policy(folder))):
        result["warnings"].append("no class has a `match` table, so nothing is adopted")
    return result


def adopts_pods(folder: Path) -> bool:
    """Whether the policy in force has keys for pods."""
    try:
        text = ask(folder, "GetDocuments")["policy"]["text"]
    except (Failure, BadInput):
        return False
    is_mentioned = any(kind in text for kind in POD_KINDS)  # Parsing a long policy is slow.
    return is_mentioned and CgroupMatcher(parse_policy(text, "the policy in force")).finds_pods


def busy_pods(folder: Path, of: str, nodes_max: int = NODES_MAX) -> Json:
    """The pods that have work in a domain or on a node, the busiest first."""
    members = (each for each in ask(folder, "GetStatus")["members"] if not is_gone(each))
    within = [each for each in members if of in (each["name"], *domains(each["location"]))]
    nodes = {each["name"]: each["address"] for each in within if not each["manager_only"]}
    if not nodes:
        raise BadInput(f"{quoted(of)} has no live node; see `rackbank status`")
    if len(nodes) > nodes_max:
        raise BadInput(f"{quoted(of)} has over {nodes_max:,} nodes; name a smaller domain")
    replies = _query_in_batches(folder, nodes, {"topic": PODS_TOPIC})
    answers = {node: json.loads(each["json"]) for node, each in replies.items() if "json" in each}
    pods = [pod | {"node": node} for node, each in answers.items() for pod in each]
    pods.sort(key=lambda pod: -pod["usage"])
    return {"of": of, "pods": pods, "unanswered": [node for node in nodes if node not in answers]}


def _query_local_agent(folder: Path, query: Json, *, optional: bool) -> dict[str, Json]:
    """Returns the local agent's reply under its name, or nothing if no agent answers.

    If `optional`, an agent that can't make a plan, such as a dev cluster's, counts as none. A
    policy file can then still be tried on this machine.
    """
    try:
        answer = ask(folder, "Canvass", node=True, inquiry=query)
    except (Failure, BadInput):
        return {}
    reply = answer["replies"][0]
    return {} if optional and "problem" in reply else {answer["asked"]: reply}


def _current_policy(folder: Path) -> tuple[str, str]:
    """Returns a policy's text and its source: the policy in force, or else the folder's file."""
    if (folder / CONFIGURATION).exists():
        try:
            return ask(folder, "GetDocuments")["policy"]["text"], "the policy in force"
        except Failure:
            if (folder / POLICY).exists():
                return read_text(folder / POLICY), str(folder / POLICY)
    raise BadInput("no agent here has a policy; name a file, as in `adopt plan policy.toml`")


def _query_nodes(folder: Path, hostlist: str, query: Json) -> dict[str, Json]:
    """Sends a query to the nodes of a hostlist, and returns their replies by name."""
    members = {each["name"]: each for each in ask(folder, "GetStatus")["members"]}
    names = [name for name, each in members.items() if not each["manager_only"]]
    if hostlist != EVERY_NODE:
        names = list(dict.fromkeys(expand_hostlist(hostlist)))
    if not names:
        raise BadInput("--nodes names no node; give a hostlist such as n[1-4]")
    if unknown := [name for name in names if name not in members]:
        raise BadInput(f"no member is called {listed(unknown)}; {suggestion(unknown[0], members)}")
    gone = {"dead": "it is dead", "left": "it has left"}
    replies = {name: {"problem": gone.get(members[name]["state"])} for name in names}
    alive = {name: members[name]["address"] for name in names if not is_gone(members[name])}
    return replies | _query_in_batches(folder, alive, query)


def _query_in_batches(folder: Path, addresses: dict[str, str], query: Json) -> dict[str, Json]:
    """Sends a query to nodes, given by name and address. "Canvass" is the tag of `QueryNodes`."""
    names, replies = [*addresses], dict[str, Json]()
    for first in range(0, len(names), QUERIED_NODES_MAX):
        batch = names[first : first + QUERIED_NODES_MAX]
        answer = ask(folder, "Canvass", inquiry=query, addresses=[addresses[n] for n in batch])
        replies.update(zip(batch, answer["replies"], strict=True))
    return replies


def _merge_plans(replies: dict[str, Json]) -> Json:
    """Merges the nodes' plans. A `match` gets a warning only if it finds nothing on every node."""
    plans = {node: json.loads(reply["json"]) for node, reply in replies.items() if "json" in reply}
    nodes_by_warning: dict[str, list[str]] = {}
    for node, reply in replies.items():
        for warning in plans[node]["warnings"] if node in plans else [reply["problem"]]:
            nodes_by_warning.setdefault(warning, []).append(node)
    warnings = [
        f"{compress_hostlist(nodes)}: {text}" if any(nodes) else text
        for text, nodes in nodes_by_warning.items()
    ]
    if not plans:
        raise Failure(warnings[0])
    first, *others = (each["unmatched"] for each in plans.values())
    warnings += [text for rule, text in first.items() if all(rule in each for each in others)]
    units = [
        {"node": node or None, **unit} for node, each in plans.items() for unit in each["units"]
    ]
    return {"units": units, "warnings": warnings}
