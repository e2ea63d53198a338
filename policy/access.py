"""Who may run work in a class, and which instance a class name means for a given user."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache

from rackbank.common.errors import Failure, quoted
from rackbank.policy.classes import JobRules, Policy, ServiceClass, ancestry
from rackbank.policy.matching import CgroupMatcher
from rackbank.policy.owners import ACCOUNT, NAMESPACE, VARIABLES, Owner
from rackbank.policy.templates import DEFAULT_CLASS, INSTANCES_MAX, USER_MATCH_KINDS

_matcher = lru_cache(maxsize=1)(CgroupMatcher)


@lru_cache(maxsize=1)
def _login_classes(policy: Policy) -> Callable[[Owner], str | None]:
    """Remembers its answers, since the root checks every job's access in each period."""
    return lru_cache(maxsize=INSTANCES_MAX)(_matcher(policy).login_class)


def own_class(policy: Policy, name: str, owner: Owner) -> str:
    """The class that a user means by a name: their own instance, if it has a template beneath."""
    name = policy.canonical_name(name)
    return _own_instance(policy, name, owner) if policy.leads_to_template(name) else name


def _own_instance(policy: Policy, name: str, owner: Owner) -> str:
    """A user's leaf beneath a name. If an exception adopts their logins, it is that exception."""
    leaf = policy.leaf_for(name, owner)
    named, login = policy.find(leaf), policy.find(_login_classes(policy)(owner) or leaf)
    if not (named and login and login.template and login.template == named.template):
        return leaf
    parts = zip(name.split("/"), login.name.split("/"), login.template.split("/"), strict=False)
    return login.name if all(typed in spellings for typed, *spellings in parts) else leaf


def present_class(policy: Policy, name: str, owner: Owner) -> str:
    """The class for a user's work that was submitted under an earlier policy's class name."""
    if policy.is_leaf(name):
        template = policy.lineage(name)[0].template
        is_named_after_owner = template and policy.leaf_for(template, owner) == name
        return _own_instance(policy, template, owner) if template and is_named_after_owner else name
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
    the users whom it would adopt. So is an ordinary class that adopts work, if the user's logins
    have an instance. Otherwise a user could have a share in every lab, and leave past use or an
    empty bucket behind. A class that adopts nothing is there for anyone's `exec` and jobs.
    """
    lineage = policy.lineage(name)
    verdicts = (lists_user(each, owner) for each in lineage)
    is_open = next((is_listed for is_listed in verdicts if is_listed is not None), None)
    if lineage[0].template and not any_instance:
        if not is_open and {NAMESPACE, ACCOUNT} & lineage[0].owners.keys():
            work = "pods" if NAMESPACE in lineage[0].owners else "Slurm's jobs"
            raise Failure(f"class {quoted(lineage[0].template)} is for {work}; use another")
        if not _is_own(policy, lineage, owner):
            parent = lineage[0].template.split("{")[0].rstrip("/") or lineage[0].template
            raise Failure(
                f"class {quoted(name)} is someone else's; for yours, use {quoted(parent)}"
            )
        if is_open is None:
            verdicts = (_matches_user(policy, each, owner) for each in lineage)
            is_open = next((is_matched for is_matched in verdicts if is_matched is not None), None)
    elif is_open is None and not any_instance and _is_for_other_work(policy, lineage, owner):
        is_open = False
    if is_open is False:
        remedy = "ask the operator to add you to its users or groups"
        raise Failure(f"class {quoted(name)} isn't open to you; {remedy}")


def _is_for_other_work(policy: Policy, lineage: list[ServiceClass], owner: Owner) -> bool:
    """Whether an ordinary class adopts only others' work, while this user has an instance."""
    adopting = next((each for each in lineage if each.match or each.name == DEFAULT_CLASS), None)
    if owner.is_system or not (policy.templates and adopting):
        return False
    login = policy.find(_login_classes(policy)(owner) or "")
    if not (login and login.template):
        return False
    return adopting.name not in ancestry(login.name) and not _finds(adopting.match, owner)


def _is_own(policy: Policy, lineage: list[ServiceClass], owner: Owner) -> bool:
    """Whether each owner in an instance's name is this user, or is an exception that lists them."""
    for each in lineage:
        if each.template and each.template.endswith("}"):
            parent, _, _ = each.name.rpartition("/")
            variable = each.template.rpartition("/")[2]
            own = _own_instance(policy, f"{parent}/{variable}".lstrip("/"), owner)
            if not (f"{own}/".startswith(f"{each.name}/") or _exception_lists(policy, each, owner)):
                return False
    return True


def _exception_lists(policy: Policy, each: ServiceClass, owner: Owner) -> bool:
    keys = policy.templates.tables.get(each.name, {}) if policy.templates else {}
    own_keys = ServiceClass(each.name, **keys)
    return bool(lists_user(own_keys, owner) or _finds(own_keys.match, owner))


def _matches_user(policy: Policy, each: ServiceClass, owner: Owner) -> bool | None:
    """Whether a class's `match` is meant for a user, or None if it is about other work too.

    One that is for everyone else isn't meant for a user whose logins another class adopts.
    """
    assert policy.templates
    resolved, matcher = policy.templates.resolve(each.name), _matcher(policy)
    tables = resolved.tables if resolved else ()
    match = tuple(entry for n in tables for entry in policy.templates.tables[n].get("match", ()))
    if _finds(match, owner, exactly=True):
        return True
    if _finds(match, owner) or any(map(matcher.is_for_all_logins, tables)):
        return each.name in ancestry(_login_classes(policy)(owner) or each.name)
    return False if match and all(kind in USER_MATCH_KINDS for kind, _ in match) else None


def _finds(
    match: tuple[tuple[str, tuple[str, ...]], ...], owner: Owner, *, exactly: bool = False
) -> bool:
    names = {"users": owner.user.names, "groups": owner.group_names}
    return any(
        name == glob if exactly else fnmatchcase(name, glob)
        for kind, globs in match
        for glob in globs
        for name in names.get(kind.removeprefix("slurm_"), ())
    )
