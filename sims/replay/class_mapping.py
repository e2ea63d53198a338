"""Maps the present policy's classes to the leaves that would inherit their work in a new policy."""

from collections.abc import Callable, Iterable, Mapping

from rackbank.policy.classes import Policy, ServiceClass, ancestry, effective_leaf
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import ACCOUNT, GROUP, NAMESPACE, NO_OWNER, USER, Account, Owner
from rackbank.policy.templates import has_variable
from rackbank.policy.workloads import SLURM_KINDS, Pod, SlurmJob, Workload

FindUser = Callable[[str], Owner | None]
"""Looks a user up in the directory, by name or by id."""


def map_classes(
    names: Iterable[str],
    before: Policy,
    after: Policy,
    *,
    adopting: bool,
    find_user: FindUser = lambda name: None,
) -> dict[str, str]:
    """The leaf of `after` for each name. A name whose work no class inherits maps to itself.

    With `adopting`, a class with a `match` is assumed to hold only matched work. That work follows
    the patterns if they all move to one other class, as when a class is renamed. If the class is
    one user's, the work goes wherever that user's logins would. So too for a namespace's pods.
    """
    moved = moved_matches(before, after) if adopting else {}
    rules_change = adopting and (moved or changed_matches(before, after))
    matcher, tables = CgroupMatcher(after) if rules_change else None, before.tables

    has_labels = any(kind == "pod_labels" for e in after.tables.values() for kind, _ in e.match)

    def leaf_of(name: str) -> str:
        each = before.find(name)
        if not each or not (before.templates or after.templates):
            return effective_leaf(after, moved.get(name, name))
        user = _user_of(each)
        known = find_user(user) if user else None
        owner = known or _owner_from_name(each, user)
        table = _matching_table(before, tables, name)
        work = _workload_of(each)
        is_jobs = table and all(kind in SLURM_KINDS for kind, _ in tables[table].match)
        if matcher and isinstance(work, Pod) and not has_labels:
            if leaf := matcher.class_of_workload(CgroupTree("/", workload=work)):
                return leaf
        elif (
            matcher
            and known
            and table
            and not is_jobs
            and (leaf := _class_of_logins(matcher, known))
        ):
            return leaf
        place = moved.get(table or "") or _surviving_place(before, after, each, owner)
        return after.leaf_for(place, owner, work) if place else effective_leaf(after, name)

    return {name: leaf_of(name) for name in names}


def _matching_table(policy: Policy, tables: Mapping[str, ServiceClass], name: str) -> str | None:
    """The nearest table, of a class or its template or an ancestor, that has a `match`."""
    names = (table for each in policy.lineage(name) for table in (each.name, each.template or ""))
    return next((table for table in names if table in tables and tables[table].match), None)


def _user_of(each: ServiceClass) -> str | None:
    """The one user whose work a class holds: an instance's, or the only one that it matches."""
    if (user := each.owners.get(USER)) and user != NO_OWNER:
        return user.removeprefix("uid~")
    match each.match:
        case (("users" | "slurm_users", (user,)),) if not {*user} & {*"*?["}:
            return user
    return None


def _workload_of(each: ServiceClass) -> Workload | None:
    """A pod or a job that stands for a class's work, if that is one namespace's or account's."""
    names = {variable: name for variable, name in each.owners.items() if name != NO_OWNER}
    match each.match:
        case (("namespaces" | "slurm_accounts" as kind, (name,)),) if not {*name} & {*"*?["}:
            names.setdefault(NAMESPACE if kind == "namespaces" else ACCOUNT, name)
    if NAMESPACE in names:
        return Pod(names[NAMESPACE])
    return SlurmJob("", names[ACCOUNT]) if ACCOUNT in names else None


def _owner_from_name(each: ServiceClass, user: str | None) -> Owner | None:
    """What a class's name says of its owner, for one whom the directory doesn't know."""
    group = each.owners.get(GROUP, NO_OWNER)
    groups = () if group == NO_OWNER else (_account(group.removeprefix("gid~")),)
    return Owner(_account(user), groups) if user else None


def _account(name: str) -> Account:
    return Account(int(name)) if name.isascii() and name.isdigit() else Account(-1, name)


def _class_of_logins(matcher: CgroupMatcher, owner: Owner) -> str | None:
    own = CgroupTree(f"/user.slice/user-{owner.user.id}.slice", owner=owner)
    matcher.assign(CgroupTree("/", (CgroupTree("/user.slice", (own,)),)))
    return matcher.classes.get(own.path)


def _surviving_place(
    before: Policy, after: Policy, each: ServiceClass, owner: Owner | None
) -> str | None:
    """The class or template of `after` that is plainly the place for a class's work, if any.

    That is the class or its nearest ancestor, unless the name has come to stand for another kind
    of owner. Otherwise it is the only template that ends as the class's own does.
    """
    for name in ancestry(each.name):
        old, new = before.find(name), after.find(name)
        if old and new:
            was, now = old.owners.items(), new.owners.items()
            if now <= was or (name == each.name and was <= now):
                return name
    parts = (each.template or USER * bool(owner)).split("/")
    templates = [name for name in after.tables if has_variable(name)]
    for start in range(len(parts)):
        tail = parts[start:]
        if len(found := [t for t in templates if t.split("/")[-len(tail) :] == tail]) == 1:
            spelt = dict(zip(parts, each.name.split("/"), strict=True)) if each.template else {}
            return "/".join(spelt.get(part, part) for part in found[0].split("/"))
    return None


def moved_matches(before: Policy, after: Policy) -> dict[str, str]:
    """Maps each leaf or template whose patterns have all moved to one other class to that class."""
    classes_with: dict[tuple[str, str], set[str]] = {}
    for name, each in after.tables.items():
        for pattern in _patterns(each):
            classes_with.setdefault(pattern, set()).add(name)
    moved = {}
    for name, each in before.tables.items():
        takes_work = name in before.outline.leaves or before.leads_to_template(name)
        if takes_work and (patterns := _patterns(each)):
            found = set.intersection(*(classes_with.get(pattern, set()) for pattern in patterns))
            if len(found) == 1 and name not in found:
                moved[name] = found.pop()
    return moved


def changed_matches(before: Policy, after: Policy) -> list[str]:
    """The classes whose patterns change in any way other than such a move."""
    old, new = (
        {name: _patterns(each) for name, each in policy.tables.items()}
        for policy in (before, after)
    )
    for name, destination in moved_matches(before, after).items():
        old[destination] = old.get(destination, set()) | _patterns(before.tables[name])
        old[name] -= _patterns(before.tables[name])
    return [name for name in new | old if old.get(name, set()) != new.get(name, set())]


def _patterns(service_class: ServiceClass) -> set[tuple[str, str]]:
    return {(kind, pattern) for kind, patterns in service_class.match for pattern in patterns}
