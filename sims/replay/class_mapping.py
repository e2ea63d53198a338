"""Maps today's classes to the leaves of a new policy that their work would count as."""

from collections.abc import Iterable

from rackbank.policy.classes import Policy, ServiceClass, effective_leaf


def map_classes(
    names: Iterable[str], before: Policy, after: Policy, *, adopting: bool
) -> dict[str, str]:
    """The leaf of `after` for each name. A name whose work no class inherits maps to itself.

    With `adopting`, a class with a `match` is assumed to hold only matched work. That work follows
    the patterns if they all move to one other class, as when a class is renamed.
    """
    moved = moved_matches(before, after) if adopting else {}
    return {name: effective_leaf(after, moved.get(name, name)) for name in names}


def moved_matches(before: Policy, after: Policy) -> dict[str, str]:
    """Maps each leaf whose patterns have all moved to one other class to that class."""
    owners: dict[tuple[str, str], set[str]] = {}
    for name, each in after.classes.items():
        for pattern in _patterns(each):
            owners.setdefault(pattern, set()).add(name)
    moved = {}
    for name in before.leaves:
        if patterns := _patterns(before.classes[name]):
            new_owners = set.intersection(*(owners.get(pattern, set()) for pattern in patterns))
            if len(new_owners) == 1 and name not in new_owners:
                moved[name] = new_owners.pop()
    return moved


def changed_matches(before: Policy, after: Policy) -> list[str]:
    """The classes whose patterns change in any way other than such a move."""
    old, new = (
        {name: _patterns(each) for name, each in policy.classes.items()}
        for policy in (before, after)
    )
    for name, new_owner in moved_matches(before, after).items():
        old[new_owner] = old.get(new_owner, set()) | _patterns(before.classes[name])
        old[name] -= _patterns(before.classes[name])
    return [name for name in new | old if old.get(name, set()) != new.get(name, set())]


def _patterns(service_class: ServiceClass) -> set[tuple[str, str]]:
    return {(kind, pattern) for kind, patterns in service_class.match for pattern in patterns}
