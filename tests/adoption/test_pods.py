"""Pods' cgroups in folders that stand for the kernel's: classes, weights, quotas and bills."""

import contextlib
import json
from unittest.mock import Mock

import pytest
import trio
from rich.console import Console

from rackbank.agents.adoption import meters
from rackbank.agents.adoption.enforcer import AdoptingEnforcer
from rackbank.agents.adoption.originals import OriginalSetting
from rackbank.agents.adoption.plan import AdoptionPlanHandler, local_adoption_plan
from rackbank.agents.adoption.watcher import FileWatcher
from rackbank.agents.adoption.workloads import PodWatch, pod_watch
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.kubernetes.node_pods import NodePods
from rackbank.agents.kubernetes.pod import PodRecord
from rackbank.banking.adoption.pods import kubelet_weight
from rackbank.banking.weights import Controls
from rackbank.clients.cli.machine import _unit_row
from rackbank.clients.cli.top_pods import format_busiest, render_pods
from rackbank.hierarchy.wire.requests import NodeQuery
from rackbank.policy.file import parse_policy
from tests.history.test_changes import node  # noqa: F401
from tests.kubernetes.api_server import MockApiServer, pod_object

# ruff: noqa: F811

POLICY = parse_policy('[classes."{namespace}"]\nmatch.namespaces = ["*"]', "test")
CAPPED = parse_policy('[classes.a]\nmax = 0.2\nmatch.namespaces = ["a"]', "test")
LAYOUTS = {
    "systemd": ("kubepods.slice", "kubepods"),
    "cgroupfs": ("kubepods", None),
    "kind": ("kubelet.slice/kubelet-kubepods.slice", "kubelet-kubepods"),
    "kind with cgroupfs": ("kubelet/kubepods", None),
}


class Kubelet:
    """Makes pods' cgroups and log folders."""

    def __init__(self, node, logs):
        self.node, self.kernel, self.logs, self.count = node, node.kernel, logs, 0
        self.layout, self.pods = LAYOUTS["systemd"], NodePods(None, logs=logs)

    def cgroup(self, path):
        return Cgroup(2, *[str(self.kernel.root / path)] * 3)

    def create(self, path, weight=100, limit="max"):
        if not (self.kernel.root / path).parent.exists():
            self.create(path.rpartition("/")[0])
        if not (self.kernel.root / path).exists():
            self.kernel.create(path)
            (self.kernel.root / path / "cpu.weight").write_text(str(weight))
            (self.kernel.root / path / "cpu.max").write_text(f"{limit} 100000")
        return path

    def start(self, namespace, qos="besteffort", request=0.0, limit=None, uid=None):
        self.count += 1
        uid, (path, prefix) = uid or f"{self.count:08x}-0000-4000-8000-{0:012}", self.layout
        if qos:
            path += f"/{prefix}-{qos}.slice" if prefix else f"/{qos}"
            self.create(path, 1 if qos == "besteffort" else 14)
        name = "-".join(filter(None, (prefix, qos, f"pod{uid.replace('-', '_')}.slice")))
        path += f"/{name}" if prefix else f"/pod{uid}"
        self.create(path, kubelet_weight(request, 100), round(limit * 1e5) if limit else "max")
        self.create(f"{path}/cri-containerd-{'a' * 64}.scope")
        if namespace:
            self.name(namespace, uid)
        return path

    def name(self, namespace, uid):
        (self.logs / f"{namespace}_p{self.count}_{uid}").mkdir()
        self.pods._read_logs()

    def classes(self):
        units = (each.unit for each in self.node.subtree.units.values())
        return {str(each.workload): each.service_class for each in units if each.workload}

    def steer(self, policy, controls, busy):
        """One period, in which the `busy` pods want a whole CPU."""
        for path in busy:
            self.kernel.run(path, 1)
        self.node.period(policy)
        for path in busy:
            load = self.node.subtree.units[f"/test/{path}"].meter.load
            load.mean_wanted, load.mean_usage, load.mean_lacking = 1.0, 0.2, 1.0
        self.node.subtree.steer(controls, 1.0, self.node.subtree.work({}), exactly=False)


@pytest.fixture
def kubelet(node, tmp_path, monkeypatch):
    (logs := tmp_path / "logs").mkdir()
    kubelet = Kubelet(node, logs)
    monkeypatch.setattr(PodWatch, "watched", lambda _: kubelet.pods)
    monkeypatch.setattr(PodWatch, "listed", lambda _: kubelet.pods)
    monkeypatch.setattr(OriginalSetting, "cgroup_exists", lambda saved: saved.cgroup.exists())
    return kubelet


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pods_of_every_kind_are_found_in_every_layout(kubelet, node, layout):
    kubelet.layout = LAYOUTS[layout]
    kubelet.start("a")
    kubelet.start("a", "burstable", 0.25)
    kubelet.start("b", None, 0.5, 0.5)
    kubelet.start("c", "burstable", 0.1, uid="0123456789abcdef" * 2)  # A static pod.
    kubelet.start("kube-system", "burstable", 0.1)
    node.start(POLICY)
    expected = {"a/p1": "a", "a/p2": "a", "b/p3": "b", "c/p4": "c", "kube-system/p5": None}
    assert kubelet.classes() == {f"pod {pod}": name for pod, name in expected.items()}
    rows = local_adoption_plan(POLICY, node.subtree.scanner)["units"]
    assert {row["name"]: row["class"] for row in rows}.items() >= kubelet.classes().items()


def test_no_watch_starts_unless_the_policy_has_pods_and_so_does_the_machine(node, monkeypatch):
    monkeypatch.setattr(PodWatch, "watched", lambda _: pytest.fail("a watch was started"))
    node.start(POLICY)
    node.period(whole := parse_policy('[classes.a]\nmatch.slices = ["kubepods"]', "test"))
    Kubelet(node, node.kernel.root / "none").start(None)
    node.period(whole)
    assert node.subtree.units["/test/kubepods.slice"].unit.service_class == "a"


def test_labels_come_from_the_api_and_are_followed(node, tmp_path, monkeypatch):
    policy = parse_policy('[classes.web]\nmatch.pod_labels = ["tier=web"]', "test")
    with MockApiServer(tmp_path) as api:
        uid = "00000000-0000-4000-8000-000000000001"
        api.put(pod_object("a", "front", uid=uid, labels={"tier": "web"}, request="130m"))
        (pods := NodePods(api.client(), logs=tmp_path)).list_once()
        monkeypatch.setattr(pod_watch, "_running", pods)
        kubelet = Kubelet(node, tmp_path / "none")
        path = kubelet.start(None, "burstable", 0.13, uid=uid)
        node.start(policy)
        assert kubelet.classes() == {"pod a/front": "web"}
        kubelet.steer(policy, Controls({"web": 1.0}, {}), [path])
        assert [each.request for each in node.subtree.work({}) if each.service_class] == [0.13]
        api.put(pod_object("a", "front", uid=uid, labels={"tier": "db"}))
        pods.list_once()
        node.period(policy)
        assert kubelet.classes() == {"pod a/front": None}


def test_pods_that_are_named_late_or_gone_before_they_are_read_are_billed(kubelet, node):
    kubelet.start("a")
    node.start(POLICY)
    node.period(POLICY)
    late = kubelet.start(None, uid=(uid := "f" * 32))
    node.kernel.run(late, 2)
    node.period(POLICY)
    kubelet.name("late", uid)
    node.kernel.run(brief := kubelet.start("brief"), 3)
    node.kernel.remove(brief)
    node.period(POLICY)
    node.period(POLICY)
    assert node.billed == {"late": 2, "brief": 3}


def test_what_the_kubelet_resets_is_written_again_and_becomes_the_original(kubelet, node):
    busy = kubelet.start("a"), kubelet.start("b", "burstable", 0.1)
    best_effort, burstable = (kubelet.cgroup(path).parent() for path in busy)
    node.start(POLICY)
    controls = Controls({"a": 0.75, "b": 0.25}, {})
    for weight in (14, 14, 1, 50):
        best_effort.set_weight(1)
        burstable.set_weight(weight)
        kubelet.steer(POLICY, controls, busy)
        assert best_effort.weight() / burstable.weight() == pytest.approx(3, rel=0.15)
    node.subtree.restore_originals()
    assert (best_effort.weight(), burstable.weight()) == (1, 50)


def test_a_reset_is_undone_without_waiting_for_a_period(kubelet, node):
    busy = kubelet.start("a"), kubelet.start("b", "burstable", 0.1)
    best_effort, burstable = (kubelet.cgroup(path).parent() for path in busy)
    node.start(POLICY)
    kubelet.steer(POLICY, Controls({"a": 0.75, "b": 0.25}, {}), busy)
    planned = best_effort.weight(), burstable.weight()
    with contextlib.closing(FileWatcher()) as watcher:
        watcher.watch({each.inode: each.cgroup.weight_file for each in node.subtree.qos_cgroups})
        for cgroup, weight in ((best_effort, 1), (burstable, 50)):
            watcher.take_events()
            cgroup.set_weight(weight)
            assert watcher.take_events()
            node.subtree.undo_resets()
            assert (best_effort.weight(), burstable.weight()) == planned
    node.subtree.restore_originals()
    node.subtree.undo_resets()
    assert (best_effort.weight(), burstable.weight()) == (1, 50)


async def test_a_running_agent_undoes_a_reset_between_periods(kubelet, node):
    busy = kubelet.start("a"), kubelet.start("b", "burstable", 0.1)
    best_effort, controls = kubelet.cgroup(busy[0]).parent(), Controls({"a": 0.75, "b": 0.25}, {})
    node.start(POLICY)
    kubelet.steer(POLICY, controls, busy)
    adopter = AdoptingEnforcer(Mock(cpus=1.0), node.subtree, Mock(policy=POLICY))
    adopter._steer(controls, exactly=False)
    planned, undone = best_effort.weight(), []
    undo_resets = node.subtree.undo_resets
    node.subtree.undo_resets = lambda: undo_resets() or undone.append(best_effort.weight())
    with contextlib.closing(adopter), trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(adopter.run)
            best_effort.set_weight(1)
            while not undone:  # noqa: ASYNC110
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
    assert undone[0] == planned > 1


def test_a_resize_is_seen_even_if_the_kubelet_writes_the_weight_in_force(kubelet, node):
    def state(request):
        kubelet.pods._replace({uid: PodRecord(uid, "a", "p1", {}, request)})

    uid, controls = "a" * 32, Controls({"a": 0.75, "b": 0.25}, {})
    busy = kubelet.start("a", "burstable", 0.1, uid=uid), kubelet.start("b", "burstable", 0.1)
    pod = kubelet.cgroup(busy[0])
    state(0.1)
    node.start(POLICY)
    kubelet.steer(POLICY, controls, busy)
    assert pod.weight() == kubelet_weight(0.73, 100)
    state(0.73)
    kubelet.steer(POLICY, Controls({"a": 0.1, "b": 0.9}, {}), busy)
    assert [each.request for each in node.subtree.work({}) if each.service_class == "a"] == [0.73]
    node.subtree.restore_originals()
    assert pod.weight() == kubelet_weight(0.73, 100)


def test_a_pod_that_is_resized_gets_its_new_request_and_keeps_its_new_limit(kubelet, node):
    busy = kubelet.start("a", "burstable", 0.05, 0.5), kubelet.start("a", "burstable", 0.05)
    pod, controls = kubelet.cgroup(busy[0]), Controls({"a": 1.0}, {"a": 0.2})
    node.start(CAPPED)
    kubelet.steer(CAPPED, controls, busy)
    assert pod.quota() == pytest.approx(0.1)
    pod.set_weight(kubelet_weight(0.6, 100))
    pod.set_quota(0.9)
    kubelet.steer(CAPPED, controls, busy)
    assert pod.quota() == pytest.approx(0.63, abs=0.01)
    pod.set_weight(kubelet_weight(0.03, 100))
    pod.set_quota(0.04)
    kubelet.steer(CAPPED, controls, busy)
    assert pod.quota() == 0.04
    node.subtree.restore_originals()
    assert (pod.weight(), pod.quota()) == (kubelet_weight(0.03, 100), 0.04)


def test_top_and_the_plan_name_pods_and_say_where_a_request_decides(kubelet, node):
    busy = kubelet.start("a", "burstable", 0.6), kubelet.start("a")
    kubelet.start("a")
    guarded = parse_policy('[classes.a]\nnode_memory_max = "1G"\nmatch.namespaces = ["a"]', "test")
    node.start(CAPPED)
    kubelet.steer(CAPPED, Controls({"a": 1.0}, {"a": 0.2}), busy)
    handler = AdoptionPlanHandler(None, "", node.subtree)
    pods = [e | {"node": "n1"} for e in json.loads(handler.answer(NodeQuery("pods")).json)]
    pods.sort(key=lambda pod: pod["name"])
    assert format_busiest(pods) == "a/p1 0.20 (its request), a/p2 0.20"
    with (console := Console(width=200)).capture() as shown:
        console.print(render_pods({"of": "/", "pods": pods, "unanswered": []}, 1))
    assert " ".join(shown.get().split("\n")[2].split()) == "a/p1 a n1 0.20 1.00 0.60 request"
    plan = local_adoption_plan(guarded, node.subtree.scanner, node.subtree)
    (row,) = (_unit_row(e | {"node": "n1"}) for e in plan["units"] if e.get("held_by_request"))
    assert row[3] == "pod a/p1"
    assert "decides" in row[4]
    assert "node_memory_max doesn't bind" in plan["warnings"][0]


def test_without_an_agent_pods_have_the_kubelets_weights_and_no_quotas(kubelet, node):
    busy = kubelet.start("a"), kubelet.start("a"), kubelet.start("a", "burstable", 0.1)
    cgroups = [kubelet.cgroup(path) for path in busy]
    cgroups += [each.parent() for each in cgroups]
    before = [(each.weight(), each.quota()) for each in cgroups]
    node.start(CAPPED)
    kubelet.steer(CAPPED, Controls({"a": 1.0}, {"a": 0.2}), busy)
    assert [(each.weight(), each.quota()) for each in cgroups] != before
    plain = Controls({"a": 1.0}, {})
    node.subtree.steer(plain, 1.0, node.subtree.work({}), exactly=True, unattended=True)
    assert [(each.weight(), each.quota()) for each in cgroups] == before


@pytest.mark.parametrize(("cpuset", "name"), [("2-3", None), ("0-1,4-7", "a"), ("0-7", "a")])
def test_a_pod_with_exclusive_cpus_is_left_alone(kubelet, node, cpuset, name):
    folder = node.kernel.root / kubelet.start("a", None, 2, 2)
    (folder / "cpuset.cpus.effective").write_text("0-7\n")
    (next(folder.glob("*.scope")) / "cpuset.cpus.effective").write_text(f"{cpuset}\n")
    node.start(POLICY)
    assert kubelet.classes() == {"pod a/p1": name}


def test_idle_pods_are_not_measured_or_written(kubelet, node):
    idle = [kubelet.start("a") for _ in range(3)] + [kubelet.start("kube-system")]
    node.start(POLICY)
    for _ in range(meters.QUIET_PERIODS):
        kubelet.steer(POLICY, Controls({"a": 1.0}, {}), [])
    assert not any(each.unit.is_pod for each in node.subtree.idle.awake.values())
    assert [kubelet.cgroup(path).weight() for path in idle] == [1] * 4
