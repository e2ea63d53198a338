"""Decides which class each existing cgroup belongs to, by the policy's `match` tables.

The agent scans the cgroup file system into a `CgroupTree`, and `CgroupMatcher` divides that into
`CgroupUnit`s, which need not be systemd units. A match on a cgroup itself beats a match on an
ancestor. Among matches on one cgroup, an exact name beats a glob; then the order of `MATCH_KINDS`
decides, then the deeper class, then the first listed.
"""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rackbank.common.errors import quoted
from rackbank.common.validation import key_path
from rackbank.policy.classes import Policy, ancestry
from rackbank.policy.owners import NO_OWNER, Owner
from rackbank.policy.templates import DEFAULT_CLASS, OWNER_MATCH_KINDS

UNIT_SUFFIXES = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")
USER_SLICE = "/user.slice"
LOGIN_SLICES = ("/system.slice", USER_SLICE)
"""sshd and root's login start in these slices, so neither is ever weighted as a whole."""
_SELF_MANAGED = ("*slurmstepd.scope", "slurm", "slurm_*", "kubepods", "kubepods.slice")
"""Slurm and Kubernetes make and remove the cgroups inside these, for many users' work."""
_CONTAINER = re.compile(
    r"/((docker|libpod|crio|cri-containerd|nerdctl)-[0-9a-f]+(\.scope)?|[0-9a-f]{64}"
    r"|systemd-nspawn@[^/]+\.service|lxc\.payload\.[^/]+|lxc(\.payload)?/[^/]+)$"
)
"""How container runtimes name a container's cgroup, with systemd's driver and without."""

MATCH_KINDS = ("units", "cgroups", "slices", "users", "groups")

SYSTEM_SERVICES = [
    *("ssh", "sshd", "ssh@*", "sshd@*", "dropbear", "getty@*", "serial-getty@*", "console-getty"),
    *("systemd-*", "dbus", "dbus-broker", "polkit", "auditd", "rsyslog", "syslog-ng", "irqbalance"),
    *("NetworkManager*", "networking", "ifup@*", "wpa_supplicant", "firewalld", "multipathd"),
    *("chrony", "chronyd", "ntp", "ntpd", "ntpsec", "sssd*", "nscd", "nslcd", "munge", "iscsid"),
    *("dropbear@*", "unbound", "winbind", "gssproxy", "dhcpcd", "frr", "bird", "watchdog"),
    # Storage.
    *("rpcbind", "rpc-statd*", "rpc-gssd", "rpc-svcgssd", "nfsdcld", "autofs"),
    *("nfs-server", "nfs-mountd", "nfs-idmapd", "nfs-blkmap", "nfs-common", "nfs-ganesha"),
    *("gpfs", "mmfs*", "mmsdrserv", "mmccrmonitor", "mmsysmon", "lnet", "lustre", "beegfs-*"),
    *("ceph-mon@*", "ceph-osd@*", "ceph-mds@*", "ceph-mgr@*", "ceph-fuse@*", "ceph-*@mon.*"),
    *("ceph-*@osd.*", "ceph-*@mds.*", "ceph-*@mgr.*", "glusterd", "glusterfsd", "drbd", "drbd@*"),
    *("drbd-reactor", "o2cb", "openafs-client", "lvmlockd", "dm-event", "mdmonitor", "mdmon@*"),
    *("zfs-zed", "opensm", "openibd", "ovs-vswitchd", "ovsdb-server"),
    # Membership and fencing, where a late heartbeat gets the machine evicted or reset.
    *("corosync", "corosync-qdevice", "corosync-qnetd", "pacemaker", "pacemaker_remote", "sbd"),
    *("dlm", "sanlock", "wdmd", "fence_virtd", "ctdb", "keepalived", "heartbeat", "watchdog-mux"),
    *("pve-cluster", "pve-ha-crm", "pve-ha-lrm", "etcd", "etcd-member", "consul", "zookeeper"),
    # What runs containers, VMs and jobs, but not the work that it runs.
    *("docker", "containerd", "crio", "cri-docker", "libvirtd", "virtqemud", "virtlockd"),
    *("kubelet", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"),
    *("k3s", "k3s-agent", "rke2-server", "rke2-agent", "k0scontroller", "k0sworker", "nomad"),
    *("snap.microk8s.daemon-*", "slurmd", "slurmctld", "slurmdbd"),
]
"""The services needed to log in to a machine, repair it, and keep it in its clusters. Only an exact
name adopts one."""
_ORDINARY_WORK = ("systemd-nspawn@*", "systemd-vmspawn@*", "systemd-coredump@*")
"""These run users' work, though a pattern above finds them."""
_PROTECTED = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            *(f"{name}.service" for name in SYSTEM_SERVICES),
            *("user-0.slice", "*.socket", "*.mount", "*.swap"),
            # These are empty between logins, and would then look like any other slice.
            *(f"system-{name}.slice" for name in ("ssh", "sshd", "getty", r"serial\x2dgetty")),
        )
    )
)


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
    return any(fnmatch.fnmatchcase(cgroup_name(path), pattern) for pattern in _SELF_MANAGED)


def is_container(path: str) -> bool:
    """Whether the cgroup's name says that it is a container's."""
    return bool(_CONTAINER.search(path))


def is_indivisible(path: str) -> bool:
    """Whether the cgroup and everything beneath it must belong to one class."""
    is_unit = path.endswith(UNIT_SUFFIXES) and not path.endswith(".slice")
    return is_unit or is_self_managed(path) or is_container(path)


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


@dataclass(slots=True)
class MatchResult:
    """The result of matching a machine's cgroups: the units, and what to warn the operator of."""

    units: list[CgroupUnit] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    unmatched: dict[MatchRule, str] = field(default_factory=dict)
    """The rules that matched no cgroup, each with its warning."""


_Inheritance = tuple[list[MatchRule], Owner | None]
"""What a cgroup passes on to the cgroups beneath it: its rule, and its owner."""


@dataclass(slots=True)
class _Division:
    """The result for one subtree. It is used again for as long as that subtree stays the same."""

    cgroup: CgroupTree
    inherits: _Inheritance
    used: set[MatchRule]
    units: list[CgroupUnit] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    classes: dict[str, str | None] = field(default_factory=dict)
    passed_on: dict[str, _Inheritance] = field(default_factory=dict)
    """For each cgroup that is divisible."""
    children: dict[str, "_Division"] = field(default_factory=dict)


def has_match_rules(policy: Policy) -> bool:
    """Whether the policy adopts any work. Without a `match`, even `default` takes none."""
    return any(each.match for each in policy.tables.values())


def duplicate_rule_warnings(policy: Policy) -> list[str]:
    """Warns of each pattern that two unrelated classes list. This needs no cgroups."""
    first: dict[tuple[str, str], MatchRule] = {}
    return [
        f"{rule.key}: {quoted(rule.written)} is also matched by {quoted(other.service_class)}; "
        "list it once"
        for rule in _rules_of(policy)
        if not _are_related(rule, other := first.setdefault((rule.kind, rule.pattern), rule))
    ]


class CgroupMatcher:
    """Applies a policy's `match` rules to a machine's cgroups, redoing only what has changed."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._rules = _rules_of(policy)
        self._order = {rule: index for index, rule in enumerate(self._rules)}
        self._exact: dict[tuple[str, str], list[MatchRule]] = {}
        self._globs = [(rule, rule.pattern) for rule in self._rules if not rule.is_exact]
        for rule in self._rules:
            if rule.is_exact:
                self._exact.setdefault((rule.kind, rule.pattern), []).append(rule)
        by_owner = [rule.precedence for rule in self._rules if rule.kind in OWNER_MATCH_KINDS]
        self._best_by_owner = min(by_owner, default=None)
        self.needs_owners = bool(by_owner or (self._rules and policy.templates))
        self._to_templates = {
            r for r in self._rules if NO_OWNER in policy.leaf_for(r.service_class)
        }
        self._above_logins = [*self._rules_for(USER_SLICE, None), *self._rules_for("/", None)]
        self._latest = _Division(CgroupTree(""), ([], None), set())

    @property
    def classes(self) -> dict[str, str | None]:
        """The class of each cgroup's own processes, in the tree that was last assigned."""
        return self._latest.classes

    def assign(self, root: CgroupTree) -> MatchResult:
        rules = self._rules_for(root.path, root.owner)
        top = _Division(root, ([], None), set(rules))
        top.classes[root.path] = self._unit(root.path, rules, None).service_class
        self._divide_children(top, (rules, None), self._latest)
        self._latest = top
        unmatched = {
            rule: _why_unmatched(rule, root) for rule in self._rules if rule not in top.used
        }
        return MatchResult(top.units, top.conflicts, unmatched)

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
        rules = [rule for rule in rules if not self._spares(rule, path, owner)]
        return self._unit(path, rules, owner or owner_above).service_class

    def depends_on_owner(self, path: str) -> bool:
        """Whether a cgroup's class can be told only once its user is known."""
        if not self.needs_owners or _is_protected(cgroup_name(path)):
            return False
        own, rival = self._rules_for(path, None), self._best_by_owner
        is_settled = bool(own) and (rival is None or own[0].precedence < rival)
        return not is_settled or own[0] in self._to_templates

    def _divide_children(
        self, parent: _Division, passed_on: _Inheritance, earlier: _Division | None
    ) -> None:
        """Adds to `parent` the results for its children."""
        if not is_indivisible(parent.cgroup.path):
            parent.passed_on[parent.cgroup.path] = passed_on
        for cgroup in parent.cgroup.children:
            each = earlier.children.get(cgroup.path) if earlier else None
            is_same = each and (each.cgroup is cgroup or each.cgroup == cgroup)
            if not (each and is_same and each.inherits == passed_on):
                each = self._divide(cgroup, passed_on, each)
            parent.children[cgroup.path] = each
            parent.used |= each.used
            parent.units += each.units
            parent.conflicts += each.conflicts
            parent.classes |= each.classes
            parent.passed_on |= each.passed_on

    def _divide(
        self, cgroup: CgroupTree, inherits: _Inheritance, earlier: _Division | None
    ) -> _Division:
        """Divides a cgroup into the fewest units."""
        path, own = cgroup.path, self._rules_for(cgroup.path, cgroup.owner)
        found = _applicable(path, own, inherits[0])
        if (reason := self._why_left_alone(cgroup)) or found is None:
            unit = CgroupUnit(path, None, reason or "the machine needs it, so it keeps its weight")
            used = {rule for each in cgroup for rule in self._rules_for(each.path, each.owner)}
            return _Division(cgroup, inherits, used, [unit])
        result, owner = _Division(cgroup, inherits, set(own)), cgroup.owner or inherits[1]
        rules = [rule for rule in found if not self._spares(rule, path, cgroup.owner)]
        if rules and (first := rules[0]) in own:
            rivals = (rule for rule in rules if not self._is_fallback(rule, own))
            if other := next((rule for rule in rivals if not _are_related(rule, first)), None):
                result.conflicts.append(
                    f"{path} is matched by {quoted(first.service_class)} ({first}) and by "
                    f"{quoted(other.service_class)} ({other}); it goes to the first"
                )
        whole = self._unit(path, rules, owner)
        if found and not rules:
            whole = replace(whole, reason="it is a system account's, which a template must name")
        result.classes[path] = whole.service_class
        self._divide_children(result, (rules[:1], owner), earlier)
        if path in LOGIN_SLICES or (cgroup.quota_on_children and whole.is_capped):
            return result
        # One weight then covers the whole subtree, and needs no write as units come and go.
        is_uniform = all(part.service_class == whole.service_class for part in result.units)
        if is_uniform and (whole.service_class or not result.units or found):
            result.units = [whole]
        return result

    def _why_left_alone(self, cgroup: CgroupTree) -> str | None:
        if cgroup.pending_uid is not None and self.depends_on_owner(cgroup.path):
            return f"the user directory hasn't said yet who uid {cgroup.pending_uid} is"
        return cgroup.skip_reason

    def _spares(self, rule: MatchRule, path: str, owner: Owner | None) -> bool:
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

    def _unit(self, path: str, rules: list[MatchRule], owner: Owner | None) -> CgroupUnit:
        if not (rules or (self._rules and DEFAULT_CLASS in self.policy.classes)):
            return CgroupUnit(path, None, "no class matches it")
        leaf = self.policy.leaf_for(rules[0].service_class if rules else DEFAULT_CLASS, owner)
        reason, lineage = (
            str(rules[0]) if rules else "no class matches it",
            self.policy.lineage(leaf),
        )
        is_capped = any(each.max for each in lineage)
        return CgroupUnit(path, leaf, reason, bool(lineage[0].template), is_capped)

    def _rules_for(self, path: str, owner: Owner | None) -> list[MatchRule]:
        """The rules that match this cgroup itself, the strongest first."""
        identities = set(_identities(path, owner))
        rules = {rule for identity in identities for rule in self._exact.get(identity, ())}
        for rule, pattern in self._globs:
            if any(kind == rule.kind and _glob_matches(text, pattern) for kind, text in identities):
                rules.add(rule)
        return sorted(rules, key=lambda rule: (rule.precedence, self._order[rule]))


def _rules_of(policy: Policy) -> list[MatchRule]:
    return [
        MatchRule(name, kind, written)
        for name, each in policy.tables.items()
        for kind, patterns in each.match
        for written in patterns
    ]


def _identities(path: str, owner: Owner | None) -> Iterator[tuple[str, str]]:
    """The (kind, name) pairs by which a rule can match a cgroup."""
    yield "cgroups", path
    if (name := cgroup_name(path)).endswith(UNIT_SUFFIXES):
        yield "slices" if name.endswith(".slice") else "units", name
    if owner:
        yield from (("users", each) for each in owner.user.names)
        yield from (("groups", each) for each in owner.group_names)


def _glob_matches(text: str, pattern: str) -> bool:
    """As in a shell, a glob doesn't match across a slash."""
    parts, globs = text.split("/"), pattern.split("/")
    return len(parts) == len(globs) and all(map(fnmatch.fnmatchcase, parts, globs))


def _is_protected(name: str) -> bool:
    is_work = any(fnmatch.fnmatchcase(name, pattern) for pattern in _ORDINARY_WORK)
    return bool(_PROTECTED.match(name)) and not is_work


def _applicable(path: str, own: list[MatchRule], above: list[MatchRule]) -> list[MatchRule] | None:
    """The rules that decide a cgroup's class, the strongest first. None if it is spared."""
    if _is_protected(name := cgroup_name(path)):
        return [rule for rule in own if _names_explicitly(rule, name)] or None
    return [*own, *above]


def _names_explicitly(rule: MatchRule, name: str) -> bool:
    """Whether a rule names a protected cgroup explicitly enough to adopt it."""
    is_roots_login = name == "user-0.slice" and rule.kind == "users"
    return rule.is_exact and (is_roots_login or rule.kind not in ("users", "groups"))


def _are_related(one: MatchRule, other: MatchRule) -> bool:
    """Whether the rules have the same class, or one's class is an ancestor of the other's."""
    first, second = one.service_class, other.service_class
    return first in ancestry(second) or second in ancestry(first)


def _why_unmatched(rule: MatchRule, root: CgroupTree) -> str:
    subject, globs = f"{rule.key}: {quoted(rule.written)}", rule.pattern.split("/")
    if rule.kind == "units" and rule.pattern.endswith(".slice"):
        return f"{subject} is a slice; list it under slices"
    indivisible = (each.path for each in root if is_indivisible(each.path))
    for path in indivisible if rule.kind == "cgroups" else ():
        if _glob_matches(path, "/".join(globs[: path.count("/") + 1])):
            remedy = "match that as a whole"
            return f"{subject} lies inside {path}, which counts as one unit; {remedy}"
    return f"{subject} finds nothing; check its spelling, unless that work isn't running"
