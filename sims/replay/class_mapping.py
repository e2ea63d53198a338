"""Maps the present policy's classes to the leaves that would inherit their work in a new policy."""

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
    classes_with: dict[tuple[str, str], set[str]] = {}
    for name, each in after.classes.items():
        for pattern in _patterns(each):
            classes_with.setdefault(pattern, set()).add(name)
    moved = {}
    for name in before.leaves:
        if patterns := _patterns(before.classes[name]):
            found = set.intersection(*(classes_with.get(pattern, set()) for pattern in patterns))
            if len(found) == 1 and name not in found:
                moved[name] = found.pop()
    return moved


def changed_matches(before: Policy, after: Policy) -> list[str]:
    """The classes whose patterns change in any way other than such a move."""
    old, new = (
        {name: _patterns(each) for name, each in policy.classes.items()}
        for policy in (before, after)
    )
    for name, destination in moved_matches(before, after).items():
        old[destination] = old.get(destination, set()) | _patterns(before.classes[name])
        old[name] -= _patterns(before.classes[name])
    return [name for name in new | old if old.get(name, set()) != new.get(name, set())]


def _patterns(service_class: ServiceClass) -> set[tuple[str, str]]:
    return {(kind, pattern) for kind, patterns in service_class.match for pattern in patterns}
