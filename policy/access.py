"""Who may run work in a class, and which instance a class name means for a given user."""

from fnmatch import fnmatchcase

from rackbank.common.errors import Failure, quoted
from rackbank.policy.classes import JobRules, Policy, ServiceClass
from rackbank.policy.owners import VARIABLES, Owner
from rackbank.policy.templates import OWNER_MATCH_KINDS


def own_class(policy: Policy, name: str, owner: Owner) -> str:
    """The class that a user means by a name: their own instance, if it has a template beneath."""
    name = policy.spelt(name)
    return policy.leaf_for(name, owner) if policy.leads_to_template(name) else name


def present_class(policy: Policy, name: str, owner: Owner) -> str:
    """Where a user's earlier work in a class goes, now that a template may have come or gone."""
    if policy.is_leaf(name):
        return name
    own_parts, parts = {owner.part_for(variable) for variable in VARIABLES}, name.split("/")
    while len(parts) > 1 and parts[-1] in own_parts and not policy.find("/".join(parts)):
        parts.pop()
    leaf = own_class(policy, "/".join(parts), owner)
    return leaf if policy.is_leaf(leaf) else name


def lists_user(table: ServiceClass | JobRules, owner: Owner) -> bool | None:
    """Whether the table's `users` or `groups` include a user, or None if it sets neither key."""
    if table.users is None and table.groups is None:
        return None
    users, groups = {*(table.users or ())}, {*(table.groups or ())}
    return bool(users & {*owner.user.names} or groups & {*owner.group_names})


def require_access(policy: Policy, name: str, owner: Owner, *, any_instance: bool = False) -> None:
    """Raises unless a user may run work in a class. With `any_instance`, it may be another's.

    The nearest class that sets `users` or `groups` decides. If none does, a template is open to
    the users whom it would adopt, and an ordinary class to anyone. Otherwise a user could have a
    share in every lab.
    """
    lineage = policy.lineage(name)
    verdicts = (lists_user(each, owner) for each in lineage)
    is_open = next((is_listed for is_listed in verdicts if is_listed is not None), None)
    if lineage[0].template and not any_instance:
        if not _is_own(policy, lineage, owner):
            parent = lineage[0].template.split("{")[0].rstrip("/") or lineage[0].template
            raise Failure(
                f"class {quoted(name)} is someone else's; for yours, use {quoted(parent)}"
            )
        if is_open is None:
            verdicts = (_matches_user(policy, each, owner) for each in lineage)
            is_open = next((is_matched for is_matched in verdicts if is_matched is not None), None)
    if is_open is False:
        remedy = "ask the operator to add you to its users or groups"
        raise Failure(f"class {quoted(name)} isn't open to you; {remedy}")


def _is_own(policy: Policy, lineage: list[ServiceClass], owner: Owner) -> bool:
    """Whether each owner in an instance's name is this user, or is an exception that lists them."""
    for each in lineage:
        if each.template and each.template.endswith("}"):
            parent, _, _ = each.name.rpartition("/")
            variable = each.template.rpartition("/")[2]
            own = policy.leaf_for(f"{parent}/{variable}".lstrip("/"), owner)
            if not (f"{own}/".startswith(f"{each.name}/") or _exception_lists(policy, each, owner)):
                return False
    return True


def _exception_lists(policy: Policy, each: ServiceClass, owner: Owner) -> bool:
    keys = policy.templates.tables.get(each.name, {}) if policy.templates else {}
    own_keys = ServiceClass(each.name, **keys)
    return bool(lists_user(own_keys, owner) or _finds(own_keys.match, owner))


def _matches_user(policy: Policy, each: ServiceClass, owner: Owner) -> bool | None:
    """Whether a class's `match` finds a user, or None unless it goes by users and groups alone."""
    assert policy.templates
    resolved = policy.templates.resolve(each.name)
    tables = [policy.templates.tables[name] for name in (resolved.tables if resolved else ())]
    match = tuple(entry for keys in tables for entry in keys.get("match", ()))
    is_by_owner = match and all(kind in OWNER_MATCH_KINDS for kind, _ in match)
    return _finds(match, owner) if is_by_owner else None


def _finds(match: tuple[tuple[str, tuple[str, ...]], ...], owner: Owner) -> bool:
    names = {"users": owner.user.names, "groups": owner.group_names}
    return any(
        fnmatchcase(name, glob)
        for kind, globs in match
        for glob in globs
        for name in names.get(kind, ())
    )
