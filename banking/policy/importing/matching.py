"""Chooses the one class that adopts each user's logins, since two would be a conflict."""

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.topology.text.inputs import listed, quoted

_SUPERUSER = "root", "0"
"""Root is never matched: whoever logs in to repair a node must not be held to a class's share."""


def matched_users(classes: dict[str, Draft], diagnostics: ImportRemarks) -> dict[str, list[str]]:
    """The users for each leaf's `match`. A user goes in one class at most, to avoid conflicts."""
    leaves_of: dict[str, list[str]] = {}
    for name, draft in classes.items():
        for user in () if draft.children else draft.own_users:
            if user not in _SUPERUSER:
                leaves_of.setdefault(user, []).append(name)
    if not leaves_of:
        diagnostics.warn(
            "users are not matched",
            "--match-users",
            "no class has users of its own, so none is matched",
        )
    matched: dict[str, list[str]] = {}
    for user, leaves in leaves_of.items():
        chosen = [name for name in leaves if classes[name].own_users[user]] or leaves
        if {*user} & {*"*?["}:
            cause = "a match would take the name for a glob"
        elif len(chosen) > 1:
            cause = f"they are in {listed(chosen)}; add them to the match of one"
        else:
            matched.setdefault(chosen[0], []).append(user)
            continue
        position = classes[chosen[0]].place
        diagnostics.warn(
            "users are not matched", position, f"{quoted(user)} is not matched, as {cause}"
        )
    return matched
