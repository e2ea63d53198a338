"""`rackbank adopt plan` for one machine: each unit's class and usage, or why it has no class."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass

from rackbank.agents.adoption.scanner import CGROUPS_MAX, CgroupHandle, CgroupScanner
from rackbank.agents.adoption.workloads import sources_for
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, cgroup_name

SAMPLE_S = 0.25


def local_adoption_plan(policy: Policy, scanner: CgroupScanner) -> Json:
    """Matches this machine's cgroups against a policy, and samples their usage. It only reads."""
    matcher = CgroupMatcher(policy)
    scanner.use_sources(sources_for(matcher, once=True))
    tree, handles = scanner.scan(with_owners=True)
    assignment = matcher.assign(tree)
    listed = {unit.path: handles[unit.path] for unit in assignment.units if unit.path in handles}
    began_at, before = time.monotonic(), _usage_s(listed)
    time.sleep(SAMPLE_S)
    elapsed_s, after = time.monotonic() - began_at, _usage_s(listed)
    usage = {p: round((after[p] - before[p]) / elapsed_s, 3) for p in after.keys() & before}
    warnings = list(assignment.conflicts)
    if matcher.finds_jobs:
        from rackbank.agents.slurm.cores import cores_by_job, nothing_to_decide

        warnings += filter(None, [nothing_to_decide(cores_by_job(assignment.units, handles))])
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
        }
        for unit in assignment.units
    ]
    unmatched = {f"{rule.key} {rule.written}": text for rule, text in assignment.unmatched.items()}
    return {"units": units, "warnings": warnings, "unmatched": unmatched}


def _usage_s(handles: dict[str, CgroupHandle]) -> dict[str, float]:
    usage = {}
    for path, handle in handles.items():
        with contextlib.suppress(OSError):
            usage[path] = handle.cgroup.usage_s()
    return usage


@dataclass(eq=False)
class AdoptionPlanHandler:
    """Answers another member's query for this node's adoption plan."""

    _documents: DocumentStore
    _scanner: Callable[[], CgroupScanner] | str
    """Creates a scanner; or is the reason why this agent adopts nothing."""

    def answer(self, query: NodeQuery) -> NodeReply | ErrorReply:
        """Blocks. The query's text is a policy, or is empty for the policy in force."""
        if query.topic != "adoption":
            return ErrorReply("its release doesn't know that question; upgrade it")
        if isinstance(self._scanner, str):
            return ErrorReply(f"it adopts nothing, as {self._scanner}")
        try:
            in_force = self._documents.policy
            policy = parse_policy(query.text, "the policy") if query.text else in_force
            return NodeReply(json.dumps(local_adoption_plan(policy, self._scanner())))
        except (RackbankError, OSError) as error:
            return ErrorReply(str(error))
