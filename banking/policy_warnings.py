"""Warnings about a policy that is valid but may not do what its author intends.

The `rackbank policy` commands show them. They live here, not in `policy`, because some need the
targets that banking computes.
"""

from rackbank.banking.budgets import entitlements
from rackbank.common.errors import quoted
from rackbank.common.validation import key_path
from rackbank.policy.classes import Policy, ancestry, effective_leaf
from rackbank.policy.match_rules import duplicate_rule_warnings, rules_of
from rackbank.policy.workloads import POD_KINDS


def policy_warnings(policy: Policy, capacity: float | None = None) -> list[str]:
    """Warnings about one policy. With the cluster's `capacity`, they include unmet minimums."""
    policy = policy.outline
    warnings = [
        f"{key_path('classes', name, 'match')}: work runs only in leaves, so what this matches "
        f"and no class beneath does counts as {quoted(policy.leaves_of(name)[0])}"
        for name, each in policy.tables.items()
        if each.match and name not in policy.leaves and not policy.leads_to_template(name)
    ]
    warnings += [
        f"{key_path('classes', name, 'half_life')}: this acts among a class's children, and there "
        "are none; move it to the parent, or to the top of the file"
        for name, each in policy.tables.items()
        if each.half_life and name in policy.leaves and _sets(policy, name, "half_life")
    ]
    warnings += duplicate_rule_warnings(policy) + pod_memory_warnings(policy)
    if capacity is None:
        return warnings
    all_busy = dict.fromkeys(policy.leaves, capacity)
    for name, each in entitlements(policy, capacity, all_busy).items():
        least, node_min = policy.classes[name].min, policy.classes[name].node_min
        if least and each.target < 0.999 * least.cpus(capacity):
            warnings.append(
                f"{key_path('classes', name, 'min')}: of {capacity:g} CPUs, only "
                f"{each.target:.4g} are left for this min of {least}"
            )
        if node_min and each.target < 0.999 * node_min * capacity:
            warnings.append(
                f"{key_path('classes', name, 'node_min')}: this is above the class's fraction "
                "and comes first, so a class that is busy everywhere gets more than is shown"
            )
    return warnings


def pod_memory_warnings(policy: Policy) -> list[str]:
    """Names each `node_memory_max` on, above or beneath a class that matches pods."""
    with_pods = {rule.service_class for rule in rules_of(policy) if rule.kind in POD_KINDS}
    above = {each for name in with_pods for each in ancestry(name)}
    return [
        f"{key_path('classes', name, 'node_memory_max')}: this doesn't bind pods, since a kill "
        "would restart one; give them limits, or their namespace a ResourceQuota"
        for name, each in policy.tables.items()
        if each.node_memory_max and (name in above or not with_pods.isdisjoint(ancestry(name)))
    ]


def _sets(policy: Policy, name: str, key: str) -> bool:
    """Whether a key that a class has is in its own table, and not in a template's."""
    return not policy.templates or key in policy.templates.tables[name]


def change_warnings(before: Policy, after: Policy) -> list[str]:
    """Says what becomes of running work in each class that stops being a leaf."""
    warnings = []
    for name in filter(before.tables.__contains__, before.outline.leaves):
        leaf = before.leaf_for(name)
        if not after.is_leaf(leaf):
            new_leaf = effective_leaf(after, leaf)
            unmanaged = "unmanaged, and gets only what the classes leave"
            warnings.append(
                f"under this policy, any work that `exec` has started in {quoted(name)} counts as "
                f"{unmanaged if new_leaf == leaf else quoted(new_leaf)}"
            )
    return warnings if len(warnings) <= 5 else [*warnings[:4], f"so for {len(warnings) - 4:,} more"]
