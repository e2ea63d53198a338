"""What the importers of YARN's two schedulers share: queues, ACLs, and amounts of resources."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.common.errors import BadInput, listed, quoted
from rackbank.common.text import FilePosition
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing.draft import NUMBER, DraftBuilder, DraftClass, parse_number

ACL_NAMES_MAX = 250_000
"""The limit over all queues, each of which repeats the names of its ancestors' ACLs."""

PERCENT, WEIGHT, ABSOLUTE = "%", "w", ""
AMOUNT_CHARS_MAX = 1000

_NAME_FIRST = re.compile(rf"\s*+([\w./-]++)\s*+=\s*+({NUMBER})\s*+(%|[a-z]*+)\s*+(?:,|$)")
_NAME_LAST = re.compile(rf"\s*+({NUMBER})\s*+(%?)\s*+([a-z]*+)\s*+,?")
_CPU = "vcores", "vcore", "cpu"
_MEMORY = "memory", "memory-mb", "mb"
_MEGABYTES = {"": 1.0} | {
    prefix + ending: 1024.0 ** (power - 1) * (1.0 if ending else (1000 / 1024) ** (power + 1))
    for power, prefix in enumerate("kmgtp")
    for ending in ("", "i", "b")
}
WHOLE_CLUSTER = CpuAmount(1.0, relative=True)


@dataclass(frozen=True, slots=True)
class QueueAcl:
    """A YARN access control list: the users and groups that it admits."""

    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    @property
    def admits_all(self) -> bool:
        return "*" in self.users

    def __or__(self, other: "QueueAcl") -> "QueueAcl":
        users, groups = self.users + other.users, self.groups + other.groups
        return QueueAcl(tuple(dict.fromkeys(users)), tuple(dict.fromkeys(groups)))


Acls = Mapping[DraftClass, QueueAcl]


def add_queue(
    parent: DraftClass, name: str, where: FilePosition, builder: DraftBuilder
) -> DraftClass:
    if not name:
        raise builder.error(where, 'a queue has no name; give it one, as in name="batch"')
    if "." in name:
        problem = f"the queue name {quoted(name)} has a dot, which YARN keeps for paths"
        raise builder.error(where, f"{problem}; rename it, or nest one queue in another")
    return builder.add_class(parent, name, f"{parent.origin}.{name}", where)


def warn_of_unlisted_children(queue: DraftClass, builder: DraftBuilder) -> None:
    message = f"the queues that YARN makes on demand in {quoted(queue.origin)} get no classes"
    builder.warn("queues have children made on demand", queue.where, message)


def parse_acl(text: str, where: FilePosition, builder: DraftBuilder) -> QueueAcl:
    """An ACL is users, a space, then groups. So an ACL of only groups starts with a space."""
    lists = text.split(" ", 1)
    if "*" in map(str.strip, lists):
        return QueueAcl(("*",))
    users, groups = (
        [name for each in re.split(r"[,\n]", names) if (name := each.strip())]
        for names in (*lists, "")[:2]
    )
    if "*" in users + groups:
        message = f"the * in {quoted(text.strip())} admits nobody, as in YARN"
        builder.warn("stars among names", where, f"{message}; alone, it would admit everyone")
    if groups and (lists[0].endswith(",") or (not users and text[-1].isspace())):
        message = f"{listed([*map(quoted, groups)])} counts as a group, as in YARN"
        builder.warn("blanks in ACLs", where, f"{message}, because it follows a blank")
    return QueueAcl(
        *(
            tuple(builder.check_login(where, n) for n in each if n != "*")
            for each in (users, groups)
        )
    )


def apply_acls(root: DraftClass, submit: Acls, administer: Acls, builder: DraftBuilder) -> None:
    """Sets each leaf's `users` and `groups` from the ACLs.

    YARN admits whoever may submit to or administer a queue or any ancestor. A policy uses only the
    nearest list, so each leaf gets the union of them all.
    """
    submit, administer = ({root: QueueAcl(("*",)), **each} for each in (submit, administer))
    names = 0

    def descend(queue: DraftClass, above: QueueAcl) -> None:
        nonlocal names
        own = submit.get(queue, QueueAcl())
        allowed = above | own | administer.get(queue, QueueAcl())
        if (names := names + len(allowed.users) + len(allowed.groups)) > ACL_NAMES_MAX:
            problem = "the queues' ACLs, with those that they inherit, have more names than"
            limit = f"the limit of {ACL_NAMES_MAX:,}"
            raise builder.error(queue.where, f"{problem} {limit}; use groups")
        queue.own_users = {} if own.admits_all else dict.fromkeys(own.users, False)
        if allowed.admits_all:
            if queue in submit and not own.admits_all and queue is not root:
                message = f"anyone may use {quoted(queue.origin)}, as in YARN"
                cause = "an ACL of * on it or above it (root's default) outweighs its own"
                builder.warn("ACLs have no effect", queue.where, f"{message}, where {cause}")
        elif not queue.children:
            queue.groups = list(allowed.groups) or None
            queue.users = list(allowed.users) if allowed.users or not allowed.groups else None
        for child in queue.children:
            descend(child, allowed)

    descend(root, QueueAcl())


class YarnQuantity(NamedTuple):
    """An amount of one resource. Its `unit` is `PERCENT`, `WEIGHT` or `ABSOLUTE`."""

    value: float
    unit: str


class YarnResources(NamedTuple):
    """The CPU and the memory in one YARN setting, such as a capacity or a maximum."""

    cpu: YarnQuantity | None = None
    memory: YarnQuantity | None = None
    """An absolute amount is in megabytes."""


def parse_resources(
    text: str, setting: str, builder: DraftBuilder, *, notes_memory: bool = True
) -> YarnResources:
    """Parses `1024 mb, 2 vcores`, `vcores=2, memory-mb=1024`, `50% cpu, 20% memory` or `50%`."""
    example = "[memory=4096,vcores=4]" if "[" in text else "4096 mb, 4 vcores"
    invalid = BadInput(f'{setting} {quoted(text.strip())} won\'t do; write it as "{example}"')
    rest, offset = text.strip().lower().removeprefix("[").removesuffix("]").strip(), 0
    if len(rest) > AMOUNT_CHARS_MAX:
        raise BadInput(f"{setting} is longer than the limit of {AMOUNT_CHARS_MAX:,}; shorten it")
    pattern, quantities = _NAME_FIRST if "=" in rest else _NAME_LAST, {}
    while offset < len(rest) or not offset:
        if not (term := pattern.match(rest, offset)):
            raise invalid
        name, digits, unit = term.groups() if pattern is _NAME_FIRST else term.group(3, 1, 2)
        offset, value = term.end(), parse_number(digits, setting)
        if unit == PERCENT and value > 100:
            raise BadInput(f"{setting} {quoted(text.strip())} is above 100%; lower it")
        if name in _CPU and unit in (PERCENT, WEIGHT, ABSOLUTE):
            quantities["cpu"] = YarnQuantity(value, unit)
        elif name in _MEMORY and unit in (PERCENT, WEIGHT):
            quantities["memory"] = YarnQuantity(value, unit)
        elif name in _MEMORY and unit in _MEGABYTES:
            quantities["memory"] = YarnQuantity(value * _MEGABYTES[unit], ABSOLUTE)
        elif not name and unit == PERCENT and term[0] == rest:
            return YarnResources(YarnQuantity(value, unit), YarnQuantity(value, unit))
        elif name not in _CPU + _MEMORY and (pattern is _NAME_FIRST or name == "disks"):
            builder.note_unsupported(f"{name} in {setting}")
        else:
            raise invalid
    if "memory" in quantities and notes_memory:
        builder.note_unsupported(f"memory in {setting}")
    return YarnResources(**quantities)


def parse_bound(
    text: str, setting: str, where: FilePosition, whole: CpuAmount, builder: DraftBuilder
) -> CpuAmount | None:
    """The CPUs in a minimum or a maximum, if it gives any. A percentage is relative to `whole`."""
    with builder.at(where):
        cpu, memory = parse_resources(text, setting, builder)
    if cpu is None or cpu.unit == WEIGHT:
        return None
    if not cpu.value and memory and memory.value:
        if "max" in setting.lower():
            message = f"{setting} {quoted(text.strip())} sets no max"
            cause = "0 vcores beside some memory usually means that only memory counts"
            builder.warn("maxima of 0 vcores", where, f"{message}, since {cause}")
        return None
    if cpu.unit == PERCENT:
        return CpuAmount(whole.value * cpu.value / 100, whole.relative)
    return CpuAmount(cpu.value)
