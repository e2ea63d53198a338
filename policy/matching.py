"""Decides which class each existing cgroup belongs to, by the policy's `match` tables.

The agent scans the cgroup file system into a `CgroupTree`, and `CgroupMatcher` divides that into
`CgroupUnit`s, which need not be systemd units. A match on a cgroup itself beats a match on an
ancestor. Among matches on one cgroup, an exact name beats a glob; then the order of `MATCH_KINDS`
decides, then the deeper class, then the first listed.

What Kubernetes or Slurm manages is one unit, unless the policy has keys for pods or for jobs. Then
each pod or job is a unit, which only those keys find.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rackbank.common.errors import quoted
from rackbank.policy.classes import Policy
from rackbank.policy.match_rules import (
    UNIT_SUFFIXES,
    MatchRule,
    RuleIndex,
    are_related,
    glob_matches,
    rules_of,
)
from rackbank.policy.owners import NO_OWNER, Owner
from rackbank.policy.protected import is_protected
from rackbank.policy.templates import DEFAULT_CLASS, OWNER_MATCH_KINDS
from rackbank.policy.workloads import POD_KINDS, SLURM_KINDS, SYSTEM_NAMESPACE, Pod, Workload

USER_SLICE = "/user.slice"
LOGIN_SLICES = ("/system.slice", USER_SLICE)
"""sshd and root's login start in these slices, so neither is ever weighted as a whole."""
_SLURM_ROOT = re.compile(r".*slurmstepd\.scope|slurm|slurm_.*")
_PODS_ROOT = re.compile(r"kubepods|(.+-)?kubepods\.slice")
"""Slurm and Kubernetes make and remove the cgroups inside these, for many users' work. A kubelet
with a `cgroupRoot`, as in kind, puts that before its slice's name."""
_CONTAINER = re.compile(
    r"/((docker|libpod|crio|cri-containerd|nerdctl)-[0-9a-f]+(\.scope)?|[0-9a-f]{64}"
    r"|systemd-nspawn@[^/]+\.service|lxc\.payload\.[^/]+|lxc(\.payload)?/[^/]+)$"
)
"""How container runtimes name a container's cgroup, with systemd's driver and without."""


@dataclass(frozen=True, slots=True)
class CgroupTree:
    """A cgroup as the agent found it, with the cgroups beneath it. Iterating visits them all."""

    path: str
    """As /proc/PID/cgroup gives it."""
    children: tuple["CgroupTree", ...] = ()
    """Empty for a systemd unit, which manages the cgroups inside it itself."""
    owner: Owner | None = None
    skip_reason: str | None = None
    """Why rackbank can't control the cgroup, whatever the policy says."""
    quota_on_children: bool = False
    """Whether quotas go on the children, as v1 refuses a child's quota above its parent's."""
    pending_uid: int | None = None
    """The id of the cgroup's user, for as long as the directory hasn't said who that is."""
    workload: Workload | None = None
    """The pod or the Slurm job that the cgroup is. It has children only if quotas go on them."""
    is_pending: bool = False
    """Whether a pod's or a job's owner has yet to be named. Its time is held until then."""

    def __iter__(self) -> Iterator["CgroupTree"]:
        yield self
        for child in self.children:
            yield from child


def cgroup_name(path: str) -> str:
    """A path's last part, without the _ that systemd puts before a name like a kernel file's."""
    name = path.rpartition("/")[2]
    return name.removeprefix("_") if name.endswith(UNIT_SUFFIXES) else name


def cgroup_parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def cgroup_contains(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(outer.rstrip("/") + "/")


def is_self_managed(path: str) -> bool:
    """Whether another scheduler manages what is inside the cgroup."""
    return is_slurm_root(path) or cgroup_name(path) in ("kubepods", "kubepods.slice")


def is_slurm_root(path: str) -> bool:
    return bool(_SLURM_ROOT.fullmatch(cgroup_name(path)))


def is_pods_root(path: str) -> bool:
    return bool(_PODS_ROOT.fullmatch(cgroup_name(path)))


def is_container(path: str) -> bool:
    """Whether the cgroup's name says that it is a container's."""
    return bool(_CONTAINER.search(path))


def is_indivisible(path: str) -> bool:
    """Whether the cgroup and everything beneath it must belong to one class."""
    is_unit = path.endswith(UNIT_SUFFIXES) and not path.endswith(".slice")
    return is_unit or is_self_managed(path) or is_container(path)


@dataclass(frozen=True, slots=True)
class CgroupUnit:
    """A cgroup that, with everything beneath it, either belongs to one class or is left alone."""

    path: str
    service_class: str | None
    """A leaf class, or None for a cgroup that is left alone."""
    reason: str
    """The rule that matched, or why none applies, in words."""
    is_instance: bool = False
    is_capped: bool = False
    """Whether the class comes from a template, and whether it is under any `max`."""
    workload: Workload | None = None

    @property
    def is_pod(self) -> bool:
        """Whether the unit is a pod, or one of its containers."""
        return isinstance(self.workload, Pod)

    @property
    def may_idle(self) -> bool:
        """Whether a node may have hundreds like it, so that it is reported only while it works."""
        return self.is_instance or self.is_pod


@dataclass(slots=True)
class MatchResult:
    """The result of matching a machine's cgroups: the units, and what to warn the operator of."""

    units: list[CgroupUnit] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    unused: list[MatchRule] = field(default_factory=list)
    root: CgroupTree = field(default=CgroupTree(""), repr=False)

    @property
    def unmatched(self) -> dict[MatchRule, str]:
        """A warning for each rule that matched no cgroup. It is too slow to make at every scan."""
        indivisible = [each.path for each in self.root if is_indivisible(each.path)]
        return {rule: _why_unmatched(rule, indivisible) for rule in self.unused}


_Inheritance = tuple[list[MatchRule], Owner | None]
"""What a cgroup passes on to the cgroups beneath it: its rule, and its owner."""


@dataclass(slots=True)
class _SubtreeMatch:
    """The result of matching one subtree, which is reused while that subtree stays the same."""

    cgroup: CgroupTree
    inherits: _Inheritance
    used: set[MatchRule]
    units: list[CgroupUnit] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    classes: dict[str, str | None] = field(default_factory=dict)
    passed_on: dict[str, _Inheritance] = field(default_factory=dict)
    """For each cgroup that is divisible."""
    children: dict[str, "_SubtreeMatch"] = field(default_factory=dict)


def has_match_rules(policy: Policy) -> bool:
    """Whether the policy adopts any work. Without a `match`, even `default` takes none."""
    return any(each.match for each in policy.tables.values())


class CgroupMatcher:
    """Applies a policy's `match` rules to a machine's cgroups, redoing only what has changed."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._rules = rules_of(policy)
        self._index, kinds = RuleIndex(self._rules), {rule.kind for rule in self._rules}
        self.finds_pods = not kinds.isdisjoint(POD_KINDS)
        self.finds_jobs = not kinds.isdisjoint(SLURM_KINDS)
        by_owner = [rule.precedence for rule in self._rules if rule.kind in OWNER_MATCH_KINDS]
        self._best_by_owner = min(by_owner, default=None)
        self.needs_owners = bool(by_owner or self.finds_jobs or (self._rules and policy.templates))
        self._to_templates = {
            r for r in self._rules if NO_OWNER in policy.leaf_for(r.service_class)
        }
        self._above_logins = [*self._rules_for(USER_SLICE, None), *self._rules_for("/", None)]
        self._latest = _SubtreeMatch(CgroupTree(""), ([], None), set())

    @property
    def classes(self) -> dict[str, str | None]:
        """The class of each cgroup's own processes, in the tree that was last assigned."""
        return self._latest.classes

    def assign(self, root: CgroupTree) -> MatchResult:
        rules = self._rules_for(root.path, root.owner)
        top = _SubtreeMatch(root, ([], None), set(rules))
        top.classes[root.path] = self._unit(root.path, rules, None).service_class
        self._divide_children(top, (rules, None), self._latest)
        self._latest = top
        unused = [rule for rule in self._rules if rule not in top.used]
        return MatchResult(top.units, top.conflicts, unused, root)

    def login_class(self, owner: Owner) -> str | None:
        """The class that adopts a person's logins, on a machine with systemd."""
        path = f"{USER_SLICE}/user-{owner.user.id}.slice"
        rules = [*self._rules_for(path, owner), *self._above_logins]
        return self._unit(path, rules, owner).service_class

    def is_for_all_logins(self, table: str) -> bool:
        """Whether a table takes the logins that no rule for users or groups finds."""
        return table == DEFAULT_CLASS or any(r.service_class == table for r in self._above_logins)

    def is_divisible(self, path: str) -> bool:
        """Whether children of a cgroup, in the tree last assigned, may differ from it in class."""
        return path in self._latest.passed_on

    def class_of(self, path: str, owner: Owner | None) -> str | None:
        """The class of a cgroup that was missing from the tree, though its parent was there."""
        if not self.is_divisible(cgroup_parent(path)):
            return None
        above, owner_above = self._latest.passed_on[cgroup_parent(path)]
        if (rules := _applicable(path, self._rules_for(path, owner), above)) is None:
            return None
        rules = [rule for rule in rules if not self._skips_system_account(rule, path, owner)]
        return self._unit(path, rules, owner or owner_above).service_class

    def class_of_workload(self, cgroup: CgroupTree) -> str | None:
        """The class of a pod or a job, which may have gone along with its parent."""
        path, passed_on = cgroup.path, self._latest.passed_on
        while path not in passed_on and path != "/":
            path = cgroup_parent(path)
        division = self._divide_inside(cgroup, passed_on.get(path, ([], None)), None)
        return division.classes[cgroup.path]

    def depends_on_owner(self, path: str) -> bool:
        """Whether a cgroup's class can be told only once its user is known."""
        if not self.needs_owners or is_protected(cgroup_name(path)):
            return False
        own, by_owner = self._rules_for(path, None), self._best_by_owner
        is_settled = bool(own) and (by_owner is None or own[0].precedence < by_owner)
        return not is_settled or own[0] in self._to_templates

    def _divide_children(
        self,
        parent: _SubtreeMatch,
        passed_on: _Inheritance,
        earlier: _SubtreeMatch | None,
        *,
        is_inside: bool = False,
    ) -> None:
        """Adds to `parent` the results for its children."""
        path = parent.cgroup.path
        if (is_inside := is_inside or self._looks_inside(path)) or not is_indivisible(path):
            parent.passed_on[path] = passed_on
        divide = self._divide_inside if is_inside else self._divide
        for cgroup in parent.cgroup.children:
            each = earlier.children.get(cgroup.path) if earlier else None
            is_same = each and (each.cgroup is cgroup or each.cgroup == cgroup)
            if not (each and is_same and each.inherits == passed_on):
                each = divide(cgroup, passed_on, each)
            parent.children[cgroup.path] = each
            parent.used |= each.used
            parent.units += each.units
            parent.conflicts += each.conflicts
            parent.classes |= each.classes
            parent.passed_on |= each.passed_on

    def _divide(
        self, cgroup: CgroupTree, inherits: _Inheritance, earlier: _SubtreeMatch | None
    ) -> _SubtreeMatch:
        """Divides a cgroup into the fewest units."""
        path, own = cgroup.path, self._rules_for(cgroup.path, cgroup.owner)
        found = _applicable(path, own, inherits[0])
        if (reason := self._why_left_alone(cgroup)) or found is None:
            unit = CgroupUnit(path, None, reason or "the machine needs it, so it keeps its weight")
            used = {rule for each in cgroup for rule in self._rules_for(each.path, each.owner)}
            return _SubtreeMatch(cgroup, inherits, used, [unit])
        result, owner = _SubtreeMatch(cgroup, inherits, set(own)), cgroup.owner or inherits[1]
        rules = [rule for rule in found if not self._skips_system_account(rule, path, cgroup.owner)]
        result.conflicts += self._conflicts(path, rules, own)
        whole = self._unit(path, rules, owner)
        if found and not rules:
            whole = replace(whole, reason="it is a system account's, which a template must name")
        result.classes[path] = whole.service_class
        self._divide_children(result, (rules[:1], owner), earlier)
        if path in LOGIN_SLICES or (cgroup.quota_on_children and whole.is_capped):
            return result
        if any(part.workload for part in result.units) or (
            result.units and self._looks_inside(path)
        ):
            return result
        # One weight then covers the whole subtree, and needs no write as units come and go.
        is_uniform = all(part.service_class == whole.service_class for part in result.units)
        if is_uniform and (whole.service_class or not result.units or found):
            result.units = [whole]
        return result

    def _looks_inside(self, path: str) -> bool:
        return (self.finds_pods and is_pods_root(path)) or (self.finds_jobs and is_slurm_root(path))

    def _divide_inside(
        self, cgroup: CgroupTree, inherits: _Inheritance, earlier: _SubtreeMatch | None
    ) -> _SubtreeMatch:
        """Divides a cgroup that Kubernetes or Slurm manages into pods or jobs, and the rest."""
        path, work, own = cgroup.path, cgroup.workload, self._workload_rules(cgroup)
        result, reason = _SubtreeMatch(cgroup, inherits, set(own)), cgroup.skip_reason
        if cgroup.pending_uid is not None:
            reason = _why_pending(cgroup)
        elif _is_system(work) and not own:
            reason = f"it is in {SYSTEM_NAMESPACE}, which a class must name exactly"
        elif not (reason or work or cgroup.children):
            reason = "it holds no pod or job"
        rules = [*own, *inherits[0]]
        unit = (
            CgroupUnit(path, None, reason)
            if reason
            else self._unit(path, rules, cgroup.owner, work)
        )
        result.classes[path] = unit.service_class
        if reason or work:
            result.units = [replace(unit, workload=work)]
            result.conflicts += self._conflicts(str(work), own, own)
            if not (work or cgroup.skip_reason):  # An empty QoS cgroup, say, may get a pod.
                result.passed_on[path] = inherits
            if work and cgroup.quota_on_children:
                parts = [replace(unit, path=each.path, workload=work) for each in cgroup.children]
                result.classes |= {each.path: unit.service_class for each in parts}
                result.passed_on[path] = inherits
                result.units = parts if unit.is_capped else result.units
        else:
            self._divide_children(result, inherits, earlier, is_inside=True)
        return result

    def _conflicts(self, subject: str, rules: list[MatchRule], own: list[MatchRule]) -> list[str]:
        if not (rules and (first := rules[0]) in own):
            return []
        conflicting = (r for r in rules if not (self._is_fallback(r, own) or are_related(r, first)))
        return [
            f"{subject} is matched by {quoted(first.service_class)} ({first}) and by "
            f"{quoted(other.service_class)} ({other}); it goes to the first"
            for other in itertools.islice(conflicting, 1)
        ]

    def _why_left_alone(self, cgroup: CgroupTree) -> str | None:
        if cgroup.pending_uid is not None and self.depends_on_owner(cgroup.path):
            return _why_pending(cgroup)
        return cgroup.skip_reason

    def _skips_system_account(self, rule: MatchRule, path: str, owner: Owner | None) -> bool:
        """Whether a rule that is meant for every person has found root's or a service's account."""
        if not (owner and owner.is_system and rule in self._to_templates):
            return False
        if rule.kind in OWNER_MATCH_KINDS:
            return not rule.is_exact
        name = cgroup_name(path)
        return name == f"user-{owner.user.id}.slice" and rule.pattern not in (name, path)

    def _is_fallback(self, rule: MatchRule, own: list[MatchRule]) -> bool:
        """Whether a rule is a template's, for everyone whom no more exact rule finds."""
        is_broad = not rule.is_exact or rule not in own
        return is_broad and self.policy.leads_to_template(rule.service_class)

    def _unit(
        self, path: str, rules: list[MatchRule], owner: Owner | None, work: Workload | None = None
    ) -> CgroupUnit:
        if not (rules or (self._rules and DEFAULT_CLASS in self.policy.classes)):
            return CgroupUnit(path, None, "no class matches it")
        leaf = self.policy.leaf_for(rules[0].service_class if rules else DEFAULT_CLASS, owner, work)
        reason, lineage = (
            str(rules[0]) if rules else "no class matches it",
            self.policy.lineage(leaf),
        )
        is_capped = any(each.max for each in lineage)
        return CgroupUnit(path, leaf, reason, bool(lineage[0].template), is_capped)

    def _rules_for(self, path: str, owner: Owner | None) -> list[MatchRule]:
        """The rules that match this cgroup itself, the strongest first."""
        return self._index.find(_identities(path, owner))

    def _workload_rules(self, cgroup: CgroupTree) -> list[MatchRule]:
        """The rules that match a pod or a job. Kubernetes' own pods must be named exactly."""
        if not (work := cgroup.workload):
            return []
        pod = work if isinstance(work, Pod) else None
        rules = self._index.find(work.identities(cgroup.owner), pod)
        return (
            [r for r in rules if (r.kind, r.pattern) == ("namespaces", SYSTEM_NAMESPACE)]
            if _is_system(work)
            else rules
        )


def _why_pending(cgroup: CgroupTree) -> str:
    return f"the user directory hasn't said yet who uid {cgroup.pending_uid} is"


def _is_system(workload: Workload | None) -> bool:
    return isinstance(workload, Pod) and workload.namespace == SYSTEM_NAMESPACE


def _identities(path: str, owner: Owner | None) -> Iterator[tuple[str, str]]:
    """The (kind, name) pairs by which a rule can match a cgroup."""
    yield "cgroups", path
    if (name := cgroup_name(path)).endswith(UNIT_SUFFIXES):
        yield "slices" if name.endswith(".slice") else "units", name
    if owner:
        yield from (("users", each) for each in owner.user.names)
        yield from (("groups", each) for each in owner.group_names)


def _applicable(path: str, own: list[MatchRule], above: list[MatchRule]) -> list[MatchRule] | None:
    """The rules that decide a cgroup's class, the strongest first. None if it is spared."""
    if is_protected(name := cgroup_name(path)):
        return [rule for rule in own if _names_explicitly(rule, name)] or None
    return [*own, *above]


def _names_explicitly(rule: MatchRule, name: str) -> bool:
    """Whether a rule names a protected cgroup explicitly enough to adopt it."""
    is_roots_login = name == "user-0.slice" and rule.kind == "users"
    return rule.is_exact and (is_roots_login or rule.kind not in ("users", "groups"))


def _why_unmatched(rule: MatchRule, indivisible: list[str]) -> str:
    subject, globs = f"{rule.key}: {quoted(rule.written)}", rule.pattern.split("/")
    if rule.kind == "units" and rule.pattern.endswith(".slice"):
        return f"{subject} is a slice; list it under slices"
    for path in indivisible if rule.kind == "cgroups" else ():
        if glob_matches(path, "/".join(globs[: path.count("/") + 1])):
            remedy = "match that as a whole"
            return f"{subject} lies inside {path}, which counts as one unit; {remedy}"
    return f"{subject} finds nothing; check its spelling, unless that work isn't running"
