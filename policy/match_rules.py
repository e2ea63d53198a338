"""`MatchRule`: one entry of a policy's `match` tables, and `RuleIndex`, which looks them up."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rackbank.common.errors import quoted
from rackbank.common.validation import key_path
from rackbank.policy.classes import Policy, ancestry
from rackbank.policy.workloads import POD_KINDS, SLURM_KINDS, Pod, required_label

UNIT_SUFFIXES = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")
MATCH_KINDS = ("units", "cgroups", "slices", "users", "groups", *POD_KINDS, *SLURM_KINDS)
_WILDCARD = re.compile(r"[*?\[]")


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
        return not _WILDCARD.search(self.written)

    @property
    def precedence(self) -> tuple[bool, int, int]:
        """Among the rules that match one cgroup, the lowest wins."""
        return not self.is_exact, MATCH_KINDS.index(self.kind), -self.service_class.count("/")


class RuleIndex:
    """A policy's rules, arranged so that a look-up tries only the few that might match.

    A glob is filed under the text with which each part of its path starts, and a selector under a
    label that it requires.
    """

    def __init__(self, rules: list[MatchRule]) -> None:
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._exact: dict[tuple[str, str], list[MatchRule]] = {}
        self._selectors: dict[tuple[str, str] | None, list[MatchRule]] = {}
        self._globs: dict[tuple[str, ...], list[tuple[MatchRule, str]]] = {}
        self._start_lengths: dict[tuple[str, int], set[tuple[int, ...]]] = {}
        """By the kind of rule, and the number of parts in its path."""
        for rule in rules:
            if rule.kind == "pod_labels":
                self._selectors.setdefault(required_label(rule.written), []).append(rule)
            elif rule.is_exact:
                self._exact.setdefault((rule.kind, rule.pattern), []).append(rule)
            else:
                starts = [_WILDCARD.split(part)[0] for part in rule.pattern.split("/")]
                self._globs.setdefault((rule.kind, *starts), []).append((rule, rule.pattern))
                lengths = self._start_lengths.setdefault((rule.kind, len(starts)), set())
                lengths.add(tuple(map(len, starts)))

    def find(self, names: Iterable[tuple[str, str]], pod: Pod | None = None) -> list[MatchRule]:
        """The rules for any of these (kind, name) pairs or a pod's labels, the strongest first."""
        rules: set[MatchRule] = set()
        for kind, text in set(names):
            rules.update(self._exact.get((kind, text), ()), self._globs_for(kind, text))
        if pod:
            likely = (r for label in (None, *pod.labels) for r in self._selectors.get(label, ()))
            rules.update(rule for rule in likely if pod.is_selected(rule.written))
        return sorted(rules, key=lambda rule: (rule.precedence, self._order[rule]))

    def _globs_for(self, kind: str, text: str) -> Iterator[MatchRule]:
        parts = text.split("/")
        for lengths in self._start_lengths.get((kind, len(parts)), ()):
            starts = (part[:length] for part, length in zip(parts, lengths, strict=True))
            for rule, pattern in self._globs.get((kind, *starts), ()):
                if glob_matches(text, pattern):
                    yield rule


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
