"""What YARN's two schedulers have in common: queues' names, and who may submit to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.remarks import Place

ACL_NAMES_MAX = 250_000
"""The limit over all queues, each of which repeats the names of its ancestors' ACLs."""


@dataclass(frozen=True, slots=True)
class Acl:
    """A YARN access control list: the users and groups that it admits."""

    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    @property
    def admits_all(self) -> bool:
        return "*" in self.users or "*" in self.groups

    def __or__(self, other: "Acl") -> "Acl":
        users, groups = self.users + other.users, self.groups + other.groups
        return Acl(tuple(dict.fromkeys(users)), tuple(dict.fromkeys(groups)))


Acls = Mapping[Draft, Acl]


def add_queue(parent: Draft, name: str, position: Place, diagnostics: ImportRemarks) -> Draft:
    if not name:
        raise diagnostics.fault(position, 'a queue has no name; give it one, as in name="batch"')
    if "." in name:
        raise diagnostics.fault(
            position,
            f"the queue name {quoted(name)} has a dot, which YARN keeps for paths; "
            "rename it, or nest one queue in another",
        )
    return diagnostics.add_class(parent, name, f"{parent.origin}.{name}", position)


def warn_of_unlisted_children(queue: Draft, diagnostics: ImportRemarks) -> None:
    diagnostics.warn(
        "queues have children made on demand",
        queue.place,
        f"the queues that YARN makes on demand in {quoted(queue.origin)} get no classes",
    )


def parse_acl(text: str, position: Place, diagnostics: ImportRemarks) -> Acl:
    """An ACL is users, a space, then groups. So an ACL of only groups starts with a space."""
    words = ",".join(name.strip() for name in text.split(",")).split()
    if len(words) == 1 and words != ["*"] and text[0].isspace():
        if text[-1].isspace():
            diagnostics.warn(
                "padded ACLs",
                position,
                f"{quoted(words[0])} has blanks on both sides and is taken for users, though YARN "
                "takes what follows a blank for groups",
            )
        else:
            words.insert(0, "")
    users, groups = (
        tuple(diagnostics.login(position, name) for name in re.findall("[^,]+", ",".join(lists)))
        for lists in (words[:1], words[1:])
    )
    return Acl(users, groups)


def admit(root: Draft, submit: Acls, administer: Acls, diagnostics: ImportRemarks) -> None:
    """Sets each leaf's `users` and `groups` from the ACLs.

    YARN admits whoever may submit to or administer a queue or any ancestor. A policy uses only the
    nearest list, so each leaf gets the union of them all.
    """
    submit, administer = ({root: Acl(("*",)), **each} for each in (submit, administer))

    names = 0

    def descend(queue: Draft, above: Acl) -> None:
        nonlocal names
        own = submit.get(queue, Acl())
        allowed = above | own | administer.get(queue, Acl())
        if (names := names + len(allowed.users) + len(allowed.groups)) > ACL_NAMES_MAX:
            raise diagnostics.fault(
                queue.place,
                f"the queues' ACLs, with those that they inherit, have more names than the limit "
                f"of {ACL_NAMES_MAX:,}; use groups",
            )
        queue.own_users = {} if own.admits_all else dict.fromkeys(own.users, False)
        if allowed.admits_all:
            if queue in submit and not own.admits_all and queue is not root:
                diagnostics.warn(
                    "ACLs have no effect",
                    queue.place,
                    f"anyone may use {quoted(queue.origin)}, as in YARN, where an ACL of * on it "
                    "or above it (root's default) outweighs its own",
                )
        elif not queue.children:
            queue.groups = list(allowed.groups) or None
            queue.users = list(allowed.users) if allowed.users or not allowed.groups else None
        for child in queue.children:
            descend(child, allowed)

    descend(root, Acl())
