"""`adopt plan` on one machine: each unit's class, and what can't be governed and why.

Answers what only this machine can tell, for whichever member asks.
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from rackbank.agents.adoption.scanner import CGROUPS_MAX, CgroupHandle, CgroupScanner
from rackbank.common.errors import RackbankError
from rackbank.common.rpc import Problem
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.wire.requests import NodeQuery, NodeReply
from rackbank.policy.cgroups import cgroup_name
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher

SAMPLE_S = 0.25


def local_adoption_plan(policy: Policy, surveyor: CgroupScanner) -> dict[str, Any]:
    """It only reads."""
    found, sites = surveyor.scan(with_owners=True)
    assignment = CgroupMatcher(policy).assign(found)
    listed = {unit.path: sites[unit.path] for unit in assignment.units if unit.path in sites}
    began_at, before = time.monotonic(), _usage_s(listed)
    time.sleep(SAMPLE_S)
    elapsed_s, after = time.monotonic() - began_at, _usage_s(listed)
    usage = {
        path: round((after[path] - before[path]) / elapsed_s, 3) for path in after.keys() & before
    }
    warnings = list(assignment.conflicts)
    if surveyor.is_truncated:
        warnings.append(f"only the first {CGROUPS_MAX:,} cgroups are looked at")
    units = [
        {
            "name": cgroup_name(unit.path),
            "cgroup": unit.path,
            "class": unit.service_class,
            "reason": unit.reason,
            "usage": usage.get(unit.path),
        }
        for unit in assignment.units
    ]
    unmatched = {f"{rule.key} {rule.written}": text for rule, text in assignment.unmatched.items()}
    return {"units": units, "warnings": warnings, "unmatched": unmatched}


def _usage_s(sites: dict[str, CgroupHandle]) -> dict[str, float]:
    usage = {}
    for path, site in sites.items():
        with contextlib.suppress(OSError):
            usage[path] = site.cgroup.usage_s()
    return usage


class AdoptionPlanHandler:
    def __init__(self, shelf: DocumentStore, surveyor: Callable[[], CgroupScanner] | str) -> None:
        """In place of a way to survey the machine, it may be given why this agent doesn't adopt."""
        self._shelf, self._surveyor = shelf, surveyor

    def answer(self, inquiry: NodeQuery) -> NodeReply | Problem:
        """It blocks."""
        if inquiry.topic != "adoption":
            return Problem("its release doesn't know that question; upgrade it")
        if isinstance(self._surveyor, str):
            return Problem(f"it adopts nothing, as {self._surveyor}")
        try:
            policy = (
                parse_policy(inquiry.text, "the policy") if inquiry.text else self._shelf.policy
            )
            return NodeReply(json.dumps(local_adoption_plan(policy, self._surveyor())))
        except (RackbankError, OSError) as error:
            return Problem(str(error))
