"""Finds the class of the process that asks, for plain `rackbank explain`."""

import contextlib

import trio

from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.cgroups.memory import node_bytes
from rackbank.agents.network.local_server import Caller
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure
from rackbank.policy.access import own_class, require_access
from rackbank.policy.classes import Policy, effective_leaf
from rackbank.policy.owners import Account, Owner
from rackbank.policy.templates import has_variable


async def find_own_class(caller: Caller, policy: Policy, enforcer: Enforcer | None) -> Json:
    """The class that the caller's process is in, or else the instances that their work can have."""
    classes = await trio.to_thread.run_sync(enforcer.classes_by_pid) if enforcer else {}
    leaf = effective_leaf(policy, classes[caller.pid][0]) if caller.pid in classes else ""
    owner, instances = Owner(Account(caller.uid)), []
    with contextlib.suppress(Failure):  # The directory may be silent, which doesn't hide a cgroup.
        owner = await caller.owner()
    if not (is_in_class := policy.is_leaf(leaf)) and policy.templates:
        instances = own_instances(policy, owner)
    return {
        "user": owner.user.name or f"uid~{caller.uid}",
        "class": leaf if is_in_class else None,
        "instances": instances,
        "memory_limits": {name: _memory_limits(policy, name) for name in instances or [leaf]},
    }


def own_instances(policy: Policy, owner: Owner) -> list[str]:
    """A user's instance of each template that is open to them."""
    found = []
    for template in filter(has_variable, policy.outline.leaves):
        with contextlib.suppress(Failure):
            require_access(policy, leaf := own_class(policy, template, owner), owner)
            found.append(leaf)
    return list(dict.fromkeys(found))


def _memory_limits(policy: Policy, name: str) -> list[Json]:
    limits = {each.name: each.node_memory_max for each in policy.lineage(name)}
    return [{"class": n, "size": limit.size(node_bytes())} for n, limit in limits.items() if limit]
