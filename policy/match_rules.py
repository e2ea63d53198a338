"""`MatchRule`: one entry of a policy's `match` tables, and `RuleIndex`, which looks them up."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.common.errors import quoted
from rackbank.common.validation import key_path
from rackbank.policy.classes import Policy, ancestry
from rackbank.policy.workloads import POD_KINDS, SLURM_KINDS, Pod

UNIT_SUFFIXES = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")
MATCH_KINDS = ("units", "cgroups", "slices", "users", "groups", *POD_KINDS, *SLURM_KINDS)


@dataclass(frozen=True, slots=True)
class MatchRule:
    """One entry of a class's `match` table, such as `units = ["nginx"]`."""

    service_class: str
    """The class or template whose table has the entry."""
    kind: str
    written: str

    def __str__(self) -> str:
        return f"{self.kind} {quoted(self.written)}"

    @property
    def key(self) -> str:
        return key_path("classes", self.service_class, "match", self.kind)

    @property
    def pattern(self) -> str:
        """The entry in normal form: with a unit suffix, and without a /sys/fs/cgroup prefix."""
        text = self.written.strip()
        if self.kind == "cgroups":
            # An empty entry must not become the root, which would match the whole machine.
            return text and "/" + f"{text}/".removeprefix("/sys/fs/cgroup/").strip("/")
        suffix = {"units": ".service", "slices": ".slice"}.get(self.kind, "")
        return text if text.endswith((*UNIT_SUFFIXES, "*")) else text + suffix

    @property
    def is_exact(self) -> bool:
        return not re.search(r"[*?\[]", self.written)

    @property
    def precedence(self) -> tuple[bool, int, int]:
        """Among the rules that match one cgroup, the lowest wins."""
        return not self.is_exact, MATCH_KINDS.index(self.kind), -self.service_class.count("/")


class RuleIndex:
    """A policy's rules, arranged so that exact names cost one look-up however many there are."""

    def __init__(self, rules: list[MatchRule]) -> None:
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._selectors = [rule for rule in rules if rule.kind == "pod_labels"]
        self._globs = [(rule, rule.pattern) for rule in rules if not rule.is_exact]
        self._exact: dict[tuple[str, str], list[MatchRule]] = {}
        for rule in rules:
            if rule.is_exact:
                self._exact.setdefault((rule.kind, rule.pattern), []).append(rule)

    def find(self, names: Iterable[tuple[str, str]], pod: Pod | None = None) -> list[MatchRule]:
        """The rules for any of these (kind, name) pairs or a pod's labels, the strongest first."""
        identities = set(names)
        rules = {rule for identity in identities for rule in self._exact.get(identity, ())}
        for rule, pattern in self._globs:
            if any(kind == rule.kind and glob_matches(text, pattern) for kind, text in identities):
                rules.add(rule)
        if pod:
            rules.update(rule for rule in self._selectors if pod.is_selected(rule.written))
        return sorted(rules, key=lambda rule: (rule.precedence, self._order[rule]))


def rules_of(policy: Policy) -> list[MatchRule]:
    return [
        MatchRule(name, kind, written)
        for name, each in policy.tables.items()
        for kind, patterns in each.match
        for written in patterns
    ]


def duplicate_rule_warnings(policy: Policy) -> list[str]:
    """Warns of each pattern that two unrelated classes list. This needs no cgroups."""
    first: dict[tuple[str, str], MatchRule] = {}
    return [
        f"{rule.key}: {quoted(rule.written)} is also matched by {quoted(other.service_class)}; "
        "list it once"
        for rule in rules_of(policy)
        if not are_related(rule, other := first.setdefault((rule.kind, rule.pattern), rule))
    ]


def glob_matches(text: str, pattern: str) -> bool:
    """As in a shell, a glob doesn't match across a slash."""
    parts, globs = text.split("/"), pattern.split("/")
    return len(parts) == len(globs) and all(map(fnmatch.fnmatchcase, parts, globs))


def are_related(one: MatchRule, other: MatchRule) -> bool:
    """Whether the rules have the same class, or one's class is an ancestor of the other's."""
    first, second = one.service_class, other.service_class
    return first in ancestry(second) or second in ancestry(first)
