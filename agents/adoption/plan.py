"""`rackbank adopt plan` for one machine: each unit's class and usage, or why it has no class."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.agents.adoption.meters import QUIET_CPUS
from rackbank.agents.adoption.scanner import CGROUPS_MAX, CgroupHandle, CgroupScanner
from rackbank.agents.adoption.subtree import AdoptedSubtree
from rackbank.agents.adoption.workloads import sources_for
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError, listed
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, CgroupUnit, cgroup_name
from rackbank.policy.workloads import Pod

SAMPLE_S = 0.25
PODS_TOPIC = "pods"


def local_adoption_plan(
    policy: Policy, scanner: CgroupScanner, subtree: AdoptedSubtree | None = None
) -> Json:
    """Matches this machine's cgroups against a policy, and samples their usage. It only reads.

    An agent's `subtree` knows pods' requests, and which of those decide.
    """
    matcher = CgroupMatcher(policy)
    scanner.use_sources(sources := sources_for(matcher, once=True))
    tree, handles = scanner.scan(with_owners=True, wait_for_sources=True)
    assignment = matcher.assign(tree)
    found = {unit.path: handles[unit.path] for unit in assignment.units if unit.path in handles}
    began_at, before = time.monotonic(), _usage_s(found)
    time.sleep(SAMPLE_S)
    elapsed_s, after = time.monotonic() - began_at, _usage_s(found)
    usage = {p: round((after[p] - before[p]) / elapsed_s, 3) for p in after.keys() & before}
    warnings = list(assignment.conflicts)
    if matcher.finds_jobs:
        from rackbank.agents.slurm.cores import cores_by_job, exclusive_cores_warning

        warnings += filter(None, [exclusive_cores_warning(cores_by_job(assignment.units, handles))])
    warnings += filter(None, (getattr(each, "problem", None) for each in sources))
    if guarded := _with_memory_max(policy, assignment.units):
        warnings.append(
            f"node_memory_max doesn't bind the pods of {listed(guarded)}; use pods' limits"
        )
    if scanner.is_truncated:
        warnings.append(f"only the first {CGROUPS_MAX:,} cgroups are looked at")
    units = [
        {
            "name": str(unit.workload or cgroup_name(unit.path)),
            "cgroup": unit.path,
            "class": unit.service_class,
            "template": policy.lineage(name)[0].template if (name := unit.service_class) else None,
            "reason": unit.reason,
            "usage": usage.get(unit.path),
            **_request_fields(unit, subtree),
        }
        for unit in assignment.units
    ]
    unmatched = {f"{rule.key} {rule.written}": text for rule, text in assignment.unmatched.items()}
    return {"units": units, "warnings": warnings, "unmatched": unmatched}


def _request_fields(unit: CgroupUnit, subtree: AdoptedSubtree | None) -> Json:
    """A pod's CPU request, and whether that decides what it gets. Empty for any other unit."""
    if not isinstance(pod := unit.workload, Pod):
        return {}
    is_known = subtree and unit.path in subtree.settings
    return {
        "request": round(
            (subtree.request_of(unit) if subtree and is_known else pod.request) or 0, 3
        ),
        "held_by_request": bool(subtree and unit.path in subtree.held_by_request),
    }


def _with_memory_max(policy: Policy, units: list[CgroupUnit]) -> list[str]:
    names = {each.service_class for each in units if each.is_pod and each.service_class}
    return sorted(n for n in names if any(each.node_memory_max for each in policy.lineage(n)))


def _busy_pods(subtree: AdoptedSubtree) -> list[Json]:
    """A row for each busy pod. Where containers are the units, each pod's are added up."""
    rows: dict[Pod, Json] = {}
    for each in subtree.idle.awake.values():
        if isinstance(pod := each.unit.workload, Pod) and each.meter.load.mean_demand >= QUIET_CPUS:
            names = {"namespace": pod.namespace, "name": pod.name, "class": each.unit.service_class}
            row = rows.setdefault(pod, names | {"held_by_request": False})
            load, fields = each.meter.load, _request_fields(each.unit, subtree)
            amounts = {"usage": load.mean_usage, "demand": load.mean_demand}
            for key, cpus in (amounts | {"request": fields["request"]}).items():
                row[key] = round(row.get(key, 0.0) + cpus, 3)
            row["held_by_request"] |= fields["held_by_request"]
    return [*rows.values()]


def _usage_s(handles: dict[str, CgroupHandle]) -> dict[str, float]:
    usage = {}
    for path, handle in handles.items():
        with contextlib.suppress(OSError):
            usage[path] = handle.cgroup.usage_s()
    return usage


@dataclass(eq=False)
class AdoptionPlanHandler:
    """Answers another member's query for this node's adoption plan, or its busy pods."""

    _documents: DocumentStore
    _scanner: Callable[[], CgroupScanner] | str
    """Creates a scanner; or is the reason why this agent adopts nothing."""
    _subtree: AdoptedSubtree | None = None

    def answer(self, query: NodeQuery) -> NodeReply | ErrorReply:
        """Blocks. The query's text is a policy, or is empty for the policy in force."""
        if query.topic == PODS_TOPIC:
            return NodeReply(json.dumps(_busy_pods(self._subtree) if self._subtree else []))
        if query.topic != "adoption":
            return ErrorReply("its release doesn't know that question; upgrade it")
        if isinstance(self._scanner, str):
            return ErrorReply(f"it adopts nothing, as {self._scanner}")
        try:
            in_force = self._documents.policy
            policy = parse_policy(query.text, "the policy") if query.text else in_force
            return NodeReply(
                json.dumps(local_adoption_plan(policy, self._scanner(), self._subtree))
            )
        except (RackbankError, OSError) as error:
            return ErrorReply(str(error))
