"""Bills against a model of the kernel's cgroups, as units come and go and policies change.

The cgroups are real folders, so the scanner, the matcher and inotify are the real ones.
"""

import errno
import os
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from rackbank.agents.adoption import accounting, scanner
from rackbank.agents.adoption.accounting import CpuAccounting
from rackbank.agents.adoption.subtree import AdoptedSubtree, NodeResources
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.counters import (
    UNKNOWN,
    CgroupCounter,
    CpuCounters,
    is_complete,
    used_between,
)
from rackbank.agents.cgroups.meters import MeterContext
from rackbank.agents.history import recorder
from rackbank.banking.measure import Measurement
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.classes import ancestry
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import Account, Owner


def policy_of(**matches):
    tables = (f'[classes."{n.replace("_", "/")}"]\nshare = 1\n{m}' for n, m in matches.items())
    return parse_policy("\n".join(tables), "the policy")


def match(kind, *patterns):
    return f"match.{kind} = {list(patterns)}"


A, B = match("units", "a*"), match("units", "b*")
POLICIES = [
    (policy_of(lab=match("slices", "lab")), lambda slice_, _: "lab" if slice_ == "lab" else None),
    (
        policy_of(lab="", lab_a=A, lab_b=B),
        lambda _, letter: {"a": "lab/a", "b": "lab/b"}.get(letter),
    ),
    (policy_of(web=A, default=""), lambda _, letter: "web" if letter == "a" else "default"),
    (
        policy_of(bio=match("slices", "lab"), web=B),
        lambda slice_, letter: "web" if letter == "b" else "bio" if slice_ == "lab" else None,
    ),
    (policy_of(web=""), lambda *_: None),
]
"""Each with the class that it gives a unit, by the unit's top slice and first letter."""
LAB, SPLIT, WEB_OR_DEFAULT, BIO_OR_WEB, NO_RULES = range(5)


class Kernel:
    """Counts time in a cgroup and all above it, and numbers cgroups in turn."""

    def __init__(self, folder):
        self.root, self.usec, self.uids, self._inodes = folder / "root", Counter(), {}, {}
        self._newest = 0
        self.create("")

    def create(self, path):
        (folder := self.root / path).mkdir()
        for name, text in (("cpu.weight", "100"), ("cgroup.procs", ""), ("cgroup.threads", "")):
            (folder / name).write_text(text)
        self._newest += 1
        self._inodes[str(folder)], self.usec[folder] = self._newest, 0
        (folder / "cpu.stat").write_text("usage_usec 0")

    def remove(self, path):
        shutil.rmtree(self.root / path)

    def run(self, path, seconds):
        for folder in (self.root / path, *(self.root / path).parents):
            if folder in self.usec:
                self.usec[folder] += round(seconds * 1e6)
                (folder / "cpu.stat").write_text(f"usage_usec {self.usec[folder]}")

    def subfolders(self, folder):
        found = (each for each in self.root.joinpath(folder).iterdir() if each.is_dir())
        return [SimpleNamespace(name=f.name, inode=lambda f=f: self.inode(f)) for f in found]

    def inode(self, folder):
        self.root.joinpath(folder).stat()
        return self._inodes[str(folder)]


def pread(descriptor, size, offset, pread=os.pread):
    """The open files of a cgroup that has gone can't be read."""
    if not os.fstat(descriptor).st_nlink:
        raise OSError(errno.ENODEV, "No such device")
    return pread(descriptor, size, offset)


class Node:
    """An agent's adoption on that kernel. `billed` outlasts the agent, as the history does."""

    def __init__(self, folder, monkeypatch):
        self.kernel, self._state = Kernel(folder), folder
        monkeypatch.setattr(os, "pread", pread)
        monkeypatch.setattr(scanner, "subfolders", self.kernel.subfolders)
        monkeypatch.setattr(accounting, "inode_of", lambda cgroup: self.kernel.inode(cgroup.cpu))
        monkeypatch.setattr(
            scanner, "uids_in", lambda c: self.kernel.uids.get(c.cpu.split("/")[-1])
        )
        at_once = SimpleNamespace(
            owner=lambda uid, *_: Owner(Account(uid)), version=lambda: 0, is_awaited=lambda _: False
        )
        monkeypatch.setattr(scanner, "directory", at_once)
        self.billed, self.accounting, self._saved = Counter(), None, None
        for path in ("lab.slice", "lab.slice/lab-x.slice", "system.slice"):
            self.kernel.create(path)

    def start(self, policy, down_s=1):
        root = Cgroup(2, *[str(self.kernel.root)] * 3)
        found = scanner.CgroupScanner("/test", root, has_systemd=False)
        node = NodeResources(1.0, MeterContext(frozenset({0}), False), None)
        self.subtree = AdoptedSubtree(found, node, self._state, Systemd())
        self.accounting = CpuAccounting(found)
        self.subtree.refresh(policy, self.accounting)
        first = {"adopted": self.accounting.counters}
        self.was_complete = is_complete(self._saved or {}, first)
        self.billed.update(used_between(self._saved or {}, first, down_s))

    def period(self, policy):
        before = {"adopted": self.accounting.counters}
        self.subtree.measure()
        self.subtree.refresh(policy, self.accounting)
        self.subtree.count_usage(self.accounting)
        self.billed.update(used_between(before, {"adopted": self.accounting.counters}))

    def stop(self):
        self._saved = {"adopted": self.accounting.counters._replace(billed_s=None)}
        self.accounting.watcher.close()
        self.subtree.idle.close()
        self.accounting = None

    def brief(self, path, seconds):
        self.kernel.create(path)
        self.kernel.run(path, seconds)
        self.kernel.remove(path)


@pytest.fixture
def node(tmp_path, monkeypatch):
    yield (node := Node(tmp_path, monkeypatch))
    if node.accounting:
        node.stop()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_crowded", [False, True])
def test_bills_equal_the_kernels_count_through_any_changes(node, seed, is_crowded):
    """With one unit ending in each period all is known. With more, nothing is billed wrongly."""
    rng, kernel, units, truth = random.Random(seed), node.kernel, [], Counter()
    policy, class_of = rng.choice(POLICIES)
    node.start(policy)

    def run(path):
        kernel.run(path, seconds := rng.randint(1, 9))
        truth[class_of(path.split(".")[0], path.split("/")[-1][0])] += seconds

    def create():
        parent = rng.choice(["lab.slice", "lab.slice/lab-x.slice", "system.slice"])
        if (path := f"{parent}/{rng.choice('abc')}{rng.randrange(4)}.scope") not in units:
            kernel.create(path)
            units.append(path)
            run(path)
            return path
        return None

    for _ in range(30):
        is_down = rng.random() < 0.2
        if is_down:
            node.stop()
        for path in rng.sample(units, len(units) // 2):
            run(path)
        for _ in range(rng.randint(0, 3 if is_crowded else 1)):
            # Nothing can show whose a unit was, if it came and went while the agent was down.
            is_brief = not is_down and rng.random() < 0.5
            if path := create() if is_brief else units and rng.choice(units):
                kernel.remove(path)
                units.remove(path)
        will_change = rng.random() < 0.3
        if not (is_down and will_change):
            create()
        if will_change:
            policy, class_of = rng.choice(POLICIES)
        (node.start if is_down else node.period)(policy)
    unmanaged, billed = truth.pop(None, 0), node.billed
    if not is_crowded:
        assert billed == truth
    assert truth.total() <= billed.total() <= truth.total() + min(unmanaged, billed[UNKNOWN])
    for name in billed.keys() - {UNKNOWN}:
        assert billed[name] <= sum(s for each, s in truth.items() if name in ancestry(each))


def test_units_of_several_classes_that_end_together_go_to_their_parent_class_or_to_none(node):
    node.start(policy := POLICIES[SPLIT][0])
    node.brief("lab.slice/a1.scope", 1)
    node.brief("lab.slice/b1.scope", 2)
    node.brief("system.slice/a1.scope", 4)
    node.brief("system.slice/c1.scope", 8)
    node.period(policy)
    assert node.billed == {"lab": 3, UNKNOWN: 12}


def test_what_came_and_went_while_the_agent_was_down_goes_only_to_a_slices_one_class(node):
    node.kernel.create("system.slice/b1.scope")
    node.start(policy := POLICIES[BIO_OR_WEB][0])
    node.stop()
    node.brief("lab.slice/a1.scope", 1)
    node.brief("system.slice/c1.scope", 2)
    node.start(policy)
    assert (node.billed, node.was_complete) == ({"bio": 1, UNKNOWN: 2}, True)


@pytest.mark.parametrize(
    ("down_s", "billed"), [(60, {"bio": 1, "web": 2}), (3600, {"bio": 1, UNKNOWN: 2})]
)
def test_a_unit_that_ends_in_a_long_downtime_may_not_have_been_the_only_one(node, down_s, billed):
    for path in (units := ["lab.slice/a1.scope", "system.slice/b1.scope"]):
        node.kernel.create(path)
    node.start(policy := POLICIES[BIO_OR_WEB][0])
    node.stop()
    for seconds, path in enumerate(units, start=1):
        node.kernel.run(path, seconds)
        node.kernel.remove(path)
    node.start(policy, down_s)
    assert node.billed == billed


def test_a_class_cgroup_that_goes_is_billed_from_its_parent():
    work, web, batch = CgroupCounter(None, 10), CgroupCounter("web", 4, 1), CgroupCounter("b", 6, 1)
    before = {"own": CpuCounters({1: work, 2: web, 3: batch}, 3)}
    after = {"own": CpuCounters({1: work._replace(total_s=17), 3: batch._replace(total_s=8)}, 3)}
    assert used_between(before, after, 86_400) == {"web": 5, "b": 2}


def test_a_slice_that_ends_with_its_units_is_billed_from_the_slice_above(node):
    node.kernel.create(unit := "lab.slice/lab-x.slice/b1.scope")
    node.start(policy := POLICIES[BIO_OR_WEB][0])
    node.kernel.run(unit, 5)
    node.kernel.remove("lab.slice/lab-x.slice")
    node.period(policy)
    assert node.billed == {"web": 5}


def test_a_unit_is_billed_to_each_of_its_users_in_turn(node, monkeypatch):
    policy = policy_of(ana=match("users", "54321"), bob=match("users", "54322"), default="")
    monkeypatch.setattr(scanner, "SCANS_PER_RECHECK", 1)
    node.start(policy)
    node.kernel.create(unit := "system.slice/a.service")
    # It starts as root, changes hands, and is at last found empty.
    for uids, seconds in (({0}, 0), ({0, 54321}, 1), ({54322}, 2), ({54322}, 4), (None, 8)):
        node.kernel.run(unit, seconds)
        node.kernel.uids["a.service"] = uids
        node.period(policy)
    node.kernel.run(unit, 16)
    node.period(policy)
    assert node.billed == {"ana": 3, "bob": 28}


def test_a_brief_unit_whose_user_was_never_seen_is_billed_only_if_its_name_settles_it(node):
    node.start(policy := policy_of(ana=match("users", "54321"), web=match("units", "web")))
    node.brief("lab.slice/user-54321.slice", 1)
    node.brief("lab.slice/lab-x.slice/web.service", 2)
    node.brief("system.slice/run-1.service", 4)
    node.period(policy)
    assert node.billed == {"ana": 1, "web": 2, UNKNOWN: 4}


def test_banking_is_told_once_of_time_that_no_meter_saw(node):
    node.kernel.create("lab.slice/b0.scope")
    node.start(policy := POLICIES[SPLIT][0])
    node.kernel.run("lab.slice/b0.scope", 100)
    node.brief("lab.slice/a1.scope", 1)
    node.kernel.create("lab.slice/a2.scope")
    node.kernel.run("lab.slice/a2.scope", 2)
    node.period(policy)
    assert node.accounting.unmetered_s == {"lab/a": 1}
    node.kernel.run("lab.slice/a2.scope", 4)
    node.kernel.remove("lab.slice/a2.scope")
    node.period(policy)
    assert node.accounting.unmetered_s == {"lab/a": 7}


def test_hours_keep_the_class_and_the_fraction_that_work_had_when_it_ran(node):
    whole, split = POLICIES[LAB][0], POLICIES[SPLIT][0]
    node.kernel.create(unit := "lab.slice/b1.scope")
    node.start(whole)
    enforcer = SimpleNamespace(counters=lambda: {"adopted": node.accounting.counters})
    noting = recorder.UsageRecorder(MemberInfo("n1", "", "/", 4), enforcer, whole)
    for policy, seconds in ((whole, 4), (split, 1), (split, 2), (split, 0)):
        node.kernel.run(unit, seconds)
        noting.record(Measurement(4, {}), None, "observe", recorder.PolicyShares(policy, 4))
        node.period(policy)
    assert noting.take().interval.used.classes == {"lab": [5, 5], "lab/b": [2, 1]}


def test_started_work_whose_class_has_been_split_or_removed_is_not_billed_to_a_sibling():
    classify = recorder.PolicyShares(policy_of(lab="", lab_a="", lab_b="", web=""), 4).classify
    assert [classify(name)[:2] for name in ("lab/b", "lab", "lab/c", "web/x", "old")] == [
        ("lab/b", 0.25),
        ("lab", 0.5),
        ("lab", 0.5),
        ("web", 0.5),
        ("old", 0),
    ]
