"""VMs in QEMU while agents die, racks are cut off, and users lack permission."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rackbank.agents.vms.inside import disks
from rackbank.clients import Cluster, Failure, VirtualMachines
from tests.real import all_alive, eventually, rackbank, root
from tests.vms.guests import counted, counts_on, monitors_of, part_of_first, write_counter

pytestmark = [pytest.mark.slow, pytest.mark.needs("qemu-system-x86_64")]

NOBODY = 65534
AS_NOBODY = f"""
import base64, os, sys
import concurrent.futures.thread
from rackbank.clients import RackbankError, VirtualMachines
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
vms = VirtualMachines()
try:
    print(eval(sys.argv[1]))
except RackbankError as error:
    print("refused:", error)
"""


def create(disk, node, name="a", service_class="web", **keywords):
    keywords = {"memory": "32M", "node": node} | keywords
    return VirtualMachines().create(name, service_class, disk, **keywords)[0]


def state_of(name="a"):
    (vm,) = VirtualMachines().get(name)
    return vm["state"], vm["node"], vm["pid"]


def slow_migration(pool, vm, target):
    """Its monitor is frozen while the stream is opened, so the fault comes halfway."""
    vms = VirtualMachines()
    os.kill(vm["pid"], signal.SIGSTOP)
    moving = pool.submit(vms.migrate, vm["name"], target)
    eventually(lambda: len(monitors_of(vms.folder)) == 2)
    time.sleep(0.5)
    return moving


def test_it_runs_on_through_the_death_of_its_agent_and_of_the_root(up, disk):
    up()
    vm = create(disk, "r2n1")
    counts_on("a")
    rackbank("dev", "kill", f"r2n1,{(old_root := root())}")
    eventually(lambda: state_of() == ("unreachable", "r2n1", vm["pid"]))
    counts_on("a")
    for name in {"r2n1", old_root}:
        rackbank("dev", "start", name)
    eventually(lambda: state_of() == ("running", "r2n1", vm["pid"]))
    eventually(lambda: rackbank("distance", "a", "r2n1").stdout == "0.5\n" if all_alive() else None)
    eventually(lambda: VirtualMachines().migrate("a", "r1n2"))
    counts_on("a")
    rackbank("dev", "down")
    assert monitors_of(VirtualMachines().folder) == []


@pytest.mark.parametrize("fault", ["its monitor", "its agent", "its link", "the source's agent"])
def test_a_migration_that_loses_its_target_halfway_leaves_it_at_the_source(up, disk, fault):
    up()
    vms, vm = VirtualMachines(), create(disk, "r1n2")
    counts_on("a")
    with ThreadPoolExecutor(1) as pool:
        moving = slow_migration(pool, vm, "r2n2")
        (other,) = {*monitors_of(vms.folder)} - {vm["pid"]}
        assert psutil.Process(other).net_connections("inet") == [], "a stranger could call there"
        if fault == "its monitor":
            os.kill(other, signal.SIGKILL)
        elif fault == "its link":
            rackbank("dev", "partition", "r2n2")
        else:
            rackbank("dev", "kill", victim := "r2n2" if fault == "its agent" else "r1n2")
            rackbank("dev", "start", victim)
        os.kill(vm["pid"], signal.SIGCONT)
        with pytest.raises(Failure, match=r"stays on r1n2|restarted"):
            moving.result()
    counts_on("a")
    rackbank("dev", "heal")
    eventually(lambda: monitors_of(vms.folder) == [vm["pid"]], 60)
    eventually(lambda: state_of() == ("running", "r1n2", vm["pid"]))
    eventually(lambda: vms.migrate("a", "r2n2"))
    counts_on("a")


def test_not_even_the_operator_can_start_it_while_it_runs_beyond_a_partition(up, disk):
    up()
    vms, vm = VirtualMachines(), create(disk, "r2n2")
    counts_on("a")
    rackbank("dev", "partition", "r2n2")
    eventually(lambda: state_of()[0] == "unreachable")
    assert "may be running on r2n2" in rackbank("vm", "start", "a", expect=1).stderr
    assert "still running" in rackbank("vm", "start", "a", "--force", expect=1).stderr
    assert monitors_of(vms.folder) == [vm["pid"]]
    counts_on("a")
    os.kill(vm["pid"], signal.SIGKILL)
    (again,) = vms.start("a", force=True)
    eventually(lambda: counted("a").count(1) == 2)
    rackbank("dev", "heal")
    eventually(all_alive)
    time.sleep(2)
    assert state_of() == ("running", again["node"], again["pid"])


def test_a_node_without_qemu_says_so_and_is_passed_over(up, disk, tmp_path):
    up("--racks=1", "--nodes=2")
    rackbank("dev", "stop", "r1n2")
    rackbank("dev", "start", "r1n2", env=os.environ | {"PATH": str(tmp_path)})
    eventually(all_alive)
    vms = VirtualMachines()
    eventually(lambda: rackbank("run", "--class=web", "--only=r1n2", "/bin/true"))
    with pytest.raises(Failure, match="on r1n2: qemu-system-x86_64 isn't on the agent's PATH"):
        create(disk, "r1n2")
    assert (vms.all(), list(vms.folder.glob("vms/*"))) == ([], [])
    assert create(disk, None, near="r1n2")["node"] == "r1n1"


@pytest.mark.cgroups
@pytest.mark.needs("unshare")
def test_a_target_that_has_only_a_copy_of_its_folder_is_refused(up, disk, tmp_path):
    up("--racks=1", "--nodes=2")
    vm = create(disk, "r1n1", directory=(shared := tmp_path / "shared"))
    shutil.copytree(shared, tmp_path / "copy")
    rackbank("dev", "stop", "r1n2")
    script = 'mount --bind "$0/copy" "$0/shared" && exec "$@"'
    rackbank("dev", "start", "r1n2", prefix=["unshare", "-m", "sh", "-c", script, tmp_path])

    def is_refused():
        with pytest.raises(Failure) as refusal:
            VirtualMachines().migrate("a", "r1n2")
        return "share its folder" in str(refusal.value)

    eventually(is_refused)
    assert state_of() == ("running", "r1n1", vm["pid"])


@pytest.mark.cgroups
def test_a_user_reaches_neither_anothers_vm_nor_a_file_that_they_cant_read(
    public_folder, monkeypatch
):
    def as_nobody(expression):
        program = [sys.executable, "-c", AS_NOBODY, expression]
        return subprocess.check_output(program, text=True)

    monkeypatch.setenv("RACKBANK_CLUSTER", str(public_folder / "dev"))
    rackbank("dev", "up", "--racks=1", "--nodes=2")
    (policy := public_folder / "dev/policy.toml").write_text(
        "[classes.web]\n[jobs]\nenabled = true"
    )
    Cluster().apply(policy)
    disk, secret = write_counter(public_folder / "disk"), write_counter(public_folder / "secret")
    secret.chmod(0o600)
    (home := public_folder / "home").mkdir()
    os.chown(home, NOBODY, NOBODY)
    roots = create(disk, None, "roots", cpus=0.1)
    for expression in ("call('roots', 'stop')", "destroy('roots')", "console('roots').__next__()"):
        assert "refused: VM roots is root's" in as_nobody(f"vms.{expression}")
    making = f"vms.create('a', 'web', '%s', cpus=0.1, directory='{home}', unchecked=True)"
    for path in (secret, f"{roots['folder']}/disk.qcow2"):
        assert "Permission denied" in as_nobody(making % path)
    disks.create_overlay(public_folder / "sly", str(secret), disks.BaseImage("raw", 512, ""))
    assert "Permission denied" in as_nobody(making % (public_folder / "sly"))
    assert list(home.iterdir()) == []

    assert "'running'" in as_nobody(making % disk)
    assert psutil.Process(state_of()[2]).uids() == (NOBODY,) * 3
    opening = {"driver": "file", "node-name": "x", "filename": str(secret), "read-only": True}
    assert "Permission denied" in as_nobody(f"vms.call('a', 'blockdev-add', {opening})")
    assert "Permission denied" in as_nobody(f"vms.suspend('a', '{public_folder}/memory')")
    assert "'running'" in as_nobody("vms.migrate('a')")
    counts_on("a")
    (log,) = home.glob("*/console.log")
    as_nobody("vms.pause('a')")
    log.unlink()
    log.symlink_to(secret)
    assert "Permission denied" in as_nobody("list(vms.console('a'))")


@pytest.mark.cgroups
def test_two_busy_guests_split_a_cpu_as_the_policy_says(up, tmp_path):
    (policy := tmp_path / "p.toml").write_text("[classes.web]\nshare = 3\n[classes.batch]\n")
    up("--racks=1", "--nodes=1", "--cpus=1", "--policy", policy)
    disk = write_counter(tmp_path / "busy", is_busy=True)
    made = [create(disk, None, name, name, cpus=0.5) for name in ("web", "batch")]
    assert "/class-web/lease-" in Path(f"/proc/{made[0]['pid']}/cgroup").read_text()
    eventually(lambda: part_of_first(made) == pytest.approx(0.75, abs=0.03))
    policy.write_text("[classes.web]\n[classes.batch]\nshare = 4\n")
    Cluster().apply(policy)
    eventually(lambda: part_of_first(made) == pytest.approx(0.2, abs=0.03))
