"""Which class each cgroup belongs to, by the policy's `match` tables.

A match on a cgroup itself comes before one on what encloses it. Among those on one cgroup, an exact
name comes before a glob; then the order of `KINDS` decides, then the deeper class, then the first.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from rackbank.banking.adoption.cgroups import (
    SLICES_TO_LOG_IN,
    UNIT_KINDS,
    Found,
    Owner,
    is_closed,
    name_of,
)
from rackbank.banking.node.strays import heir_of
from rackbank.banking.policy.tree import Policy, ancestry
from rackbank.banking.policy.validation import key_path
from rackbank.topology.text.inputs import quoted

DEFAULT_CLASS = "default"
KINDS = ("units", "cgroups", "slices", "users", "groups")

SYSTEM_SERVICES = [
    *("ssh", "sshd", "ssh@*", "sshd@*", "dropbear", "getty@*", "serial-getty@*", "console-getty"),
    *("systemd-*", "dbus", "dbus-broker", "polkit", "auditd", "rsyslog", "syslog-ng", "irqbalance"),
    *("NetworkManager*", "networking", "ifup@*", "wpa_supplicant", "firewalld", "multipathd"),
    *("chrony", "chronyd", "ntp", "ntpd", "ntpsec", "sssd*", "nscd", "nslcd", "munge", "iscsid"),
    *("rpcbind", "rpc-*", "nfs-*", "autofs", "watchdog", "corosync", "pacemaker"),
    *("docker", "containerd", "crio", "kubelet", "libvirtd", "virtqemud", "slurmd", "slurmctld"),
]
"""What a machine needs in order to be reached and mended. Only its exact name adopts one."""
_SPARED = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            *(f"{name}.service" for name in SYSTEM_SERVICES),
            *("user-0.slice", "*.socket", "*.mount", "*.swap"),
            # Empty between logins, when they would pass for any other work.
            *(f"system-{name}.slice" for name in ("ssh", "sshd", "getty", r"serial\x2dgetty")),
        )
    )
)


@dataclass(frozen=True, slots=True)
class Rule:
    """One entry of a `match` table."""

    service_class: str
    kind: str
    written: str

    def __str__(self) -> str:
        return f"{self.kind} {quoted(self.written)}"

    @property
    def key(self) -> str:
        return key_path("classes", self.service_class, "match", self.kind)

    @property
    def pattern(self) -> str:
        """With what people leave out, or paste along, put right."""
        text = self.written.strip()
        if self.kind == "cgroups":
            # A blank must not come to stand for the root, and so for the whole machine.
            return text and "/" + f"{text}/".removeprefix("/sys/fs/cgroup/").strip("/")
        suffix = {"units": ".service", "slices": ".slice"}.get(self.kind, "")
        return text if text.endswith((*UNIT_KINDS, "*")) else text + suffix

    @property
    def is_exact(self) -> bool:
        return not re.search(r"[*?\[]", self.written)


@dataclass(frozen=True, slots=True)
class Unit:
    """A cgroup that is weighted as one thing, or left alone as one."""

    path: str
    service_class: str | None
    """A leaf."""
    reason: str


@dataclass(slots=True)
class Assignment:
    units: list[Unit] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    unmatched: dict[Rule, str] = field(default_factory=dict)
    """The rules that found nothing, each with what to say of it."""


def adopts(policy: Policy) -> bool:
    """A class that is merely called `default` takes nothing, until some class has a match."""
    return any(each.match for each in policy.classes.values())


def doubled_rules(policy: Policy) -> list[str]:
    """The conflicts that show without a look at any machine."""
    first: dict[tuple[str, str], Rule] = {}
    return [
        f"{rule.key}: {quoted(rule.written)} is also matched by {quoted(rival.service_class)}; "
        "list it once"
        for rule in _rules_of(policy)
        if not _are_kin(rule, rival := first.setdefault((rule.kind, rule.pattern), rule))
    ]


class Matcher:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._rules = _rules_of(policy)
        self._place = {rule: place for place, rule in enumerate(self._rules)}
        self._exact: dict[tuple[str, str], list[Rule]] = {}
        self._globs = [(rule, rule.pattern) for rule in self._rules if not rule.is_exact]
        for rule in self._rules:
            if rule.is_exact:
                self._exact.setdefault((rule.kind, rule.pattern), []).append(rule)
        self._known: dict[tuple[str, Owner | None], list[Rule]] = {}
        self.needs_owners = any(rule.kind in ("users", "groups") for rule in self._rules)

    def assign(self, root: Found) -> Assignment:
        # Only cgroups that are still there stay known, as containers come and go without end.
        keys = [(found.path, found.owner) for found in root]
        self._known = {k: self._known[k] if k in self._known else self._on(*k) for k in keys}
        assignment = Assignment()
        for child in root.children:
            assignment.units += self._units(child, self._known[keys[0]], assignment.conflicts)
        used = {rule for rules in self._known.values() for rule in rules}
        closed = [path for path, _ in keys if is_closed(path)]
        assignment.unmatched = {r: _why_unmatched(r, closed) for r in self._rules if r not in used}
        return assignment

    def _units(self, found: Found, above: list[Rule], conflicts: list[str]) -> list[Unit]:
        own = self._known[found.path, found.owner]
        if found.obstacle:
            return [Unit(found.path, None, found.obstacle)]
        if _SPARED.match(name := name_of(found.path)):
            own, above = [rule for rule in own if _names(rule, name)], []
            if not own:
                return [Unit(found.path, None, "the machine needs it, so it keeps its weight")]
        rules = [*own, *above]
        if own and (rival := next((r for r in rules if not _are_kin(r, own[0])), None)):
            conflicts.append(
                f"{found.path} is matched by {quoted(own[0].service_class)} ({own[0]}) and by "
                f"{quoted(rival.service_class)} ({rival}); it goes to the first"
            )
        whole = self._unit(found.path, rules)
        parts = [u for each in found.children for u in self._units(each, rules[:1], conflicts)]
        # One weight does for all that is beneath, and needs no write as units come and go.
        is_uniform = all(part.service_class == whole.service_class for part in parts)
        if found.path in SLICES_TO_LOG_IN:
            return parts
        if found.caps_by_child and whole.service_class in self.policy.capped:
            return parts
        return [whole] if is_uniform and (whole.service_class or not parts) else parts

    def _unit(self, path: str, rules: list[Rule]) -> Unit:
        if rules:
            return Unit(path, heir_of(self.policy, rules[0].service_class), str(rules[0]))
        takes_rest = self._rules and DEFAULT_CLASS in self.policy.classes
        unit = Unit(path, None, "no class matches it")
        return (
            replace(unit, service_class=heir_of(self.policy, DEFAULT_CLASS)) if takes_rest else unit
        )

    def _on(self, path: str, owner: Owner | None) -> list[Rule]:
        """The rules that match this very cgroup, the strongest first."""
        facts = set(_facts(path, owner))
        rules = {rule for fact in facts for rule in self._exact.get(fact, ())}
        for rule, pattern in self._globs:
            if any(kind == rule.kind and _fits(text, pattern) for kind, text in facts):
                rules.add(rule)
        return sorted(
            rules,
            key=lambda r: (
                not r.is_exact,
                KINDS.index(r.kind),
                -r.service_class.count("/"),
                self._place[r],
            ),
        )


def _rules_of(policy: Policy) -> list[Rule]:
    return [
        Rule(name, kind, written)
        for name, each in policy.classes.items()
        for kind, patterns in each.match
        for written in patterns
    ]


def _facts(path: str, owner: Owner | None) -> Iterator[tuple[str, str]]:
    yield "cgroups", path
    if (name := name_of(path)).endswith(UNIT_KINDS):
        yield "slices" if name.endswith(".slice") else "units", name
    if owner:
        yield from (("users", each) for each in owner.user)
        yield from (("groups", each) for each in owner.groups)


def _fits(text: str, pattern: str) -> bool:
    """As in a shell, a glob doesn't reach across a slash."""
    parts, globs = text.split("/"), pattern.split("/")
    return len(parts) == len(globs) and all(map(fnmatch.fnmatchcase, parts, globs))


def _names(rule: Rule, name: str) -> bool:
    is_roots_login = name == "user-0.slice" and rule.kind == "users"
    return rule.is_exact and (is_roots_login or rule.kind not in ("users", "groups"))


def _are_kin(one: Rule, other: Rule) -> bool:
    first, second = one.service_class, other.service_class
    return first in ancestry(second) or second in ancestry(first)


def _why_unmatched(rule: Rule, closed: Iterable[str]) -> str:
    said, globs = f"{rule.key}: {quoted(rule.written)}", rule.pattern.split("/")
    if rule.kind == "units" and rule.pattern.endswith(".slice"):
        return f"{said} is a slice; list it under slices"
    for path in closed if rule.kind == "cgroups" else ():
        if _fits(path, "/".join(globs[: path.count("/") + 1])):
            return f"{said} lies inside {path}, which sets its own weights; match that as a whole"
    return f"{said} finds nothing; check its spelling, unless that work isn't running"
