"""What is asked of systemd, and what is saved first. The guest shows what systemd makes of it."""

import json
import shutil

import pytest

from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import (
    ORIGINALS,
    OriginalSettings,
    ReleaseMarker,
    SettingsWriter,
    restore_all,
)
from rackbank.agents.adoption.systemd import UNSET, NoSuchUnit, Systemd
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.banking.bandwidth import Bandwidth
from rackbank.clients import Failure, release

WEB = "/system.slice/web.service"


class FakeSystemd(Systemd):
    """Answers calls as systemd does, over a tree of plain files."""

    def __init__(self, folder):
        super().__init__(folder / "run")
        self.cgroups, self.weights, self.folders, self.is_up = folder / "cgroup", {}, {}, True
        self.unit_file = folder / "unit"

    def make(self, path, weight=UNSET, is_unit=True):
        folder = self.cgroups / path.lstrip("/")
        folder.mkdir(parents=True)
        if is_unit:
            unit = folder.name.removeprefix("_")
            weight, self.folders[unit] = self.weights.setdefault(unit, weight), folder
        (folder / "cpu.weight").write_text(str(100 if weight == UNSET else weight))
        return folder

    def _call(self, path, interface, method, signature, *body):
        if not self.is_up:
            raise Failure("the bus is down")
        if method == "Get":
            files = {"FragmentPath": self.unit_file, "DropInPaths": self._drop_ins(path, "weight")}
            return [("v", files.get(body[1], self.weights[path]))]
        if body[0] not in self.weights:
            raise NoSuchUnit(body[0])
        if method == "GetUnit":
            return [body[0]]
        unit, is_runtime, [(name, (_, weight))] = body
        assert (is_runtime, name) == (True, "CPUWeight")
        self.weights[unit] = weight
        drop_in = self._drop_ins(unit, "weight")[0]
        drop_in.parent.mkdir(parents=True, exist_ok=True)
        drop_in.write_text(f"[Service]\nCPUWeight={'' if weight == UNSET else weight}\n")
        if self.folders[unit].exists():
            (self.folders[unit] / "cpu.weight").write_text(str(100 if weight == UNSET else weight))
            (self.folders[unit] / "cpu.max").write_text("max 100000")
        return []


class Node:
    """One state folder and one fake systemd, with a writer that can be restarted."""

    def __init__(self, folder):
        self.state, self.systemd, self.faults = folder / "state", FakeSystemd(folder), []
        self.state.mkdir()
        self.systemd.make("/system.slice")
        self.restart()

    def restart(self):
        self.store = OriginalSettings(self.state)
        self.store.refresh()
        self.writer = SettingsWriter(
            self.store, self.systemd, lambda *fault: self.faults.append(fault)
        )

    def handle(self, path):
        root = Cgroup(2, *[str(self.systemd.cgroups)] * 3)
        return CgroupScanner("/", root, has_systemd=True).scan(with_owners=False)[1][path]

    def write(self, path, weight):
        return self.writer.write("weight", {self.handle(path): weight})

    def restore(self):
        return [each.path for each in self.writer.restore(list(self.store.originals.values()))]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("original", [UNSET, 250])
@pytest.mark.parametrize("name", ["web.service", "a\\x2db c;$(x).scope", "-.scope", "_cpu.service"])
def test_a_unit_is_set_through_systemd_and_left_as_it_was(node, name, original):
    node.systemd.make(path := f"/system.slice/{name}", original)
    unit = name.removeprefix("_")
    node.write(path, 7)
    node.restart()
    node.write(path, 9)
    assert (node.systemd.weights[unit], node.systemd.has_drop_in(unit, "weight")) == (9, True)
    assert node.restore() == [path]
    assert (node.systemd.weights[unit], node.systemd.has_drop_in(unit, "weight")) == (
        original,
        False,
    )
    assert (node.faults, list(node.state.iterdir())) == ([], [])


def test_what_the_operator_set_for_the_runtime_outlasts_a_reload(node):
    node.systemd.make(WEB)
    node.systemd.set("web.service", "weight", 40)
    node.write(WEB, 7)
    node.restore()
    assert node.systemd.weights["web.service"] == 40
    assert node.systemd.has_drop_in("web.service", "weight")


@pytest.mark.parametrize("starts_again", [True, False])
def test_a_service_that_stops_doesnt_keep_a_steered_weight(node, starts_again):
    folder = node.systemd.make(WEB, 250)
    node.write(WEB, 7)
    folder.rename(node.state.parent / "gone")  # So that its inode isn't used again.
    if starts_again:
        node.systemd.make(WEB)
        assert node.writer.setting_of(node.handle(WEB)).original_weight == 250
        node.write(WEB, 9)
    node.restore()
    assert node.systemd.weights["web.service"] == 250


def test_a_later_cgroup_of_the_same_name_is_not_given_an_earlier_ones_weight(node):
    folder = node.systemd.make("/jobs", 250, is_unit=False)
    node.write("/jobs", 7)
    folder.rename(node.state.parent / "gone")
    node.systemd.make("/jobs", 33, is_unit=False)
    node.restore()
    assert (folder / "cpu.weight").read_text() == "33"


def set_for_the_runtime(systemd):
    systemd.set("web.service", "weight", 40)


def set_for_good(systemd):
    systemd.weights["web.service"] = 40
    write_directly(systemd)


def edit_the_unit_file_and_reload(systemd):
    """Nothing shows in the unit or its cgroup, since rackbank's drop-in masks the file."""
    systemd.unit_file.write_text("[Service]\nCPUWeight=3\n CPUWeight = 40\n#CPUWeight=5\n")
    (systemd.unit_file.parent / "run/generator").mkdir()


def write_directly(systemd):
    (systemd.folders["web.service"] / "cpu.weight").write_text("40")


@pytest.mark.parametrize("then", ["restores", "steers", "steers without looking"])
@pytest.mark.parametrize(
    ("change", "unit_value", "has_drop_in"),
    [
        (set_for_the_runtime, 40, True),
        (set_for_good, 40, False),
        (edit_the_unit_file_and_reload, 40, False),
        (write_directly, 250, False),
    ],
)
def test_a_later_change_becomes_the_original(node, change, unit_value, has_drop_in, then):
    folder = node.systemd.make(WEB, 250)
    for weight in (6, 7, 8):
        node.write(WEB, weight)
    assert node.writer.setting_of(node.handle(WEB)).original_weight == 250
    change(node.systemd)
    if then == "steers":
        assert node.writer.setting_of(node.handle(WEB)).original_weight == 40
    if then != "restores":
        node.write(WEB, 9)
        assert node.writer.setting_of(node.handle(WEB)).original_weight == 40
    node.restart()
    assert node.restore() == [WEB]
    assert (folder / "cpu.weight").read_text() == "40"
    assert node.systemd.weights["web.service"] == unit_value
    assert node.systemd.has_drop_in("web.service", "weight") == has_drop_in


def test_a_reload_that_resets_a_direct_write_is_nobodys_change(node):
    weight = node.systemd.make(WEB, 250) / "cpu.weight"
    weight.write_text("33")
    node.write(WEB, 7)
    node.systemd.weights["web.service"] = 250  # A later drop-in masks rackbank's.
    weight.write_text("250")
    node.restore()
    assert weight.read_text() == "33"


@pytest.mark.parametrize(("theirs", "in_force"), [("20000", "20000"), ("max", "60000")])
def test_a_quota_that_was_changed_is_kept_and_never_raised(node, theirs, in_force):
    quota = node.systemd.make("/jobs", is_unit=False) / "cpu.max"
    quota.write_text("90000 100000")
    node.writer.write("quota", {node.handle("/jobs"): Bandwidth(0.5)})
    quota.write_text(f"{theirs} 100000")
    node.writer.write("quota", {node.handle("/jobs"): Bandwidth(0.6)})
    assert quota.read_text() == f"{in_force} 100000"
    node.restore()
    assert quota.read_text() == f"{theirs} 100000"


def test_a_quotas_period_is_put_back_with_it(node):
    quota = node.systemd.make("/jobs", is_unit=False) / "cpu.max"
    quota.write_text("max 50000")
    node.writer.write("quota", {node.handle("/jobs"): Bandwidth.of_quota(0.002)})
    assert quota.read_text() == "1600 800000"
    node.restart()
    node.restore()
    assert quota.read_text() == "max 50000"


def test_setting_a_weight_keeps_the_period_of_a_ceiling(node):
    quota = node.systemd.make(WEB) / "cpu.max"
    quota.write_text("500000 1000000")
    node.write(WEB, 7)
    assert quota.read_text() == "500000 1000000"


def test_setting_a_weight_doesnt_lift_a_quota_that_was_written_directly(node):
    quota = node.systemd.make(WEB) / "cpu.max"
    quota.write_text("20000 100000")
    node.write(WEB, 7)
    assert quota.read_text() == "20000 100000"
    node.restore()
    assert quota.read_text() == "20000 100000"


def test_a_weight_that_a_full_disk_couldnt_list_isnt_taken_for_a_change(node, monkeypatch):
    def fail(*_, **__):
        raise OSError("the disk is full")

    weight = node.systemd.make("/jobs", 250, is_unit=False) / "cpu.weight"
    node.write("/jobs", 7)
    monkeypatch.setattr("rackbank.agents.json_files.save", fail)
    node.write("/jobs", 9)
    assert weight.read_text() == "9"
    assert (restore_all(node.state, print), weight.read_text()) == (["/jobs"], "250")


def test_nothing_is_written_until_its_original_is_saved(node):
    node.systemd.make(WEB, 250)
    shutil.rmtree(node.state)
    assert (node.write(WEB, 7), len(node.faults)) == ([], 1)
    assert node.systemd.weights["web.service"] == 250


def test_a_unit_that_cant_be_saved_doesnt_freeze_those_that_were(node):
    for path in (WEB, new := "/system.slice/new.service"):
        node.systemd.make(path, 250)
    node.write(WEB, 7)
    shutil.rmtree(node.state)
    node.writer.write("weight", {node.handle(WEB): 9, node.handle(new): 9})
    assert (node.systemd.weights["web.service"], node.systemd.weights["new.service"]) == (9, 250)


def test_without_the_bus_the_file_is_put_back_and_systemd_is_told_later(node):
    folder = node.systemd.make(WEB, 250)
    node.write(WEB, 7)
    node.systemd.is_up = False
    assert (node.restore(), (folder / "cpu.weight").read_text(), len(node.faults)) == ([], "250", 1)
    node.systemd.is_up = True
    assert (node.restore(), node.systemd.weights["web.service"]) == ([WEB], 250)


def test_what_was_saved_before_a_reboot_is_void(node):
    node.systemd.make(WEB, 250)
    node.write(WEB, 7)
    saved = json.loads((node.state / ORIGINALS).read_text())
    (node.state / ORIGINALS).write_text(json.dumps(saved | {"boot_id": "earlier"}))
    node.restart()
    assert node.restore() == []


def test_an_agent_that_is_stuck_amid_its_writes_doesnt_lose_the_originals(node, monkeypatch):
    monkeypatch.setattr("rackbank.agents.adoption.settings._LOCK_TIMEOUT_S", 0.0)
    weight = node.systemd.make("/jobs", 250, is_unit=False) / "cpu.weight"
    with ReleaseMarker(node.state).write_lock():
        node.write("/jobs", 7)
        assert (restore_all(node.state, print), weight.read_text()) == (["/jobs"], "250")
        node.write("/jobs", 9)
    node.store.refresh()
    assert (node.restore(), weight.read_text()) == (["/jobs"], "250")


def test_what_a_stuck_agent_writes_as_it_is_uninstalled_is_put_back(node, monkeypatch):
    weight = node.systemd.make("/jobs", 250, is_unit=False) / "cpu.weight"
    monkeypatch.setattr(release, "stop_agent", lambda _: node.write("/jobs", 7))
    assert release.uninstall(node.state / "none", node.state)["restored"] == ["/jobs"]
    assert weight.read_text() == "250"


@pytest.mark.parametrize("is_unit", [False, True])
@pytest.mark.parametrize("is_first_write", [False, True])
def test_a_change_made_while_the_original_is_saved_is_kept(node, is_unit, is_first_write):
    path = WEB if is_unit else "/system.slice/jobs"
    file = node.systemd.make(path, is_unit=is_unit) / "cpu.weight"
    if not is_first_write:
        node.write(path, 7)
    add = node.store.add

    def add_and_change(originals):
        node.store.add = add
        add(originals)
        file.write_text("500")
        if is_unit:
            node.systemd.weights["web.service"] = 500

    node.store.add = add_and_change
    node.write(path, 9)
    assert file.read_text() == "9"
    node.restart()
    node.restore()
    assert (file.read_text(), node.faults) == ("500", [])
