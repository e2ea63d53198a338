"""VMs' records keep their replicas as members are retired."""

import pytest

from rackbank.scheduling.vms import records
from rackbank.scheduling.vms.directory import VmDirectory
from tests.scheduling.cluster import Refused
from tests.scheduling.retiring import forget, forget_each_other, renew, retire
from tests.simulated import racks
from tests.vms.cluster import ROOT, VmCluster


def stop_and_forget(cluster, names):
    for name in names:
        cluster.schedulers.crash(name)
    return forget(cluster, *names)


def test_every_vm_is_still_there_when_every_node_has_been_replaced():
    cluster = VmCluster(racks(2, 2), cpus=4)
    for name in ("stopped", "suspended", "running"):
        cluster.do("create", name)
    cluster.do("shutdown", "stopped", force=True)
    cluster.do("suspend", "suspended")
    for name in cluster.hosts:
        if cluster.vms()["running"]["node"] == name:
            cluster.do("migrate", "running")
        retire(cluster, name)
        assert all(name not in vm["holders"] for vm in cluster.vms().values())
        renew(cluster, name)
    assert all(vm["state"] == name for name, vm in cluster.vms().items())
    assert cluster.do("start", "stopped")["state"] == "running"
    assert cluster.do("resume", "suspended")["state"] == "running"


def test_a_running_vm_gets_new_replicas_though_most_are_forgotten_at_once():
    cluster = VmCluster(racks(1, 7))
    vm = cluster.do("create", "web")
    gone = [name for name in vm["holders"] if name != vm["node"]][:2]
    assert not stop_and_forget(cluster, gone)["stranded"]
    holders = cluster.vms()["web"]["holders"]
    assert len(set(holders) - set(gone)) == 3
    assert cluster.do("migrate", "web")["node"] != vm["node"]


def test_a_stopped_vm_that_loses_most_replicas_stays_listed_and_can_be_forced():
    cluster = VmCluster(racks(1, 7))
    cluster.do("create", "web")
    *gone, last = cluster.do("shutdown", "web", force=True)["holders"]
    cluster.sleep(2)
    assert stop_and_forget(cluster, gone)["stranded"] == ("VM web",)
    stop_and_forget(cluster, [last])
    with pytest.raises(Refused, match="must agree"):
        cluster.do("start", "web")
    assert cluster.do("start", "web", user=ROOT, force=True)["state"] == "running"
    cluster.seconds_until(
        lambda: len(cluster.record(cluster.vms()["web"]["node"], "web").replicas) == 3
    )


def test_a_forced_start_needs_a_quorum_while_the_replicas_may_come_back():
    cluster = VmCluster(racks(1, 7))
    cluster.do("create", "web")
    for name in cluster.do("shutdown", "web", force=True)["holders"][:2]:
        cluster.members.kill(name)
    cluster.sleep(8)
    with pytest.raises(Refused, match="must agree"):
        cluster.do("start", "web", user=ROOT, force=True)


def test_a_destroyed_vm_stays_destroyed_when_an_old_replica_returns_to_new_machines():
    cluster = VmCluster(racks(1, 5))
    cluster.do("create", "web")
    away = cluster.do("shutdown", "web", force=True)["holders"][0]
    cluster.sleep(2)
    retire(cluster, away)
    cluster.do("destroy", "web")
    for name in [each for each in cluster.hosts if each != away]:
        retire(cluster, name)
        renew(cluster, name)
    cluster.members.start(away)
    cluster.sleep(15)
    assert cluster.vms() == {}


def stopped_on_two():
    cluster = VmCluster(racks(1, 2))
    cluster.do("create", "web")
    cluster.do("shutdown", "web", force=True)
    cluster.sleep(2)
    return cluster


def test_two_replicas_that_forget_each_other_in_a_partition_dont_both_start_a_vm():
    forget_each_other(cluster := stopped_on_two(), *cluster.hosts)
    for name in cluster.hosts:
        cluster.via = name
        with pytest.raises(Refused, match="must agree"):
            cluster.do("start", "web")
    cluster.heal()
    cluster.sleep(5)
    assert cluster.do("start", "web")["state"] == "running"


@pytest.mark.parametrize(("end", "force"), [("stop", False), ("kill", True)])
def test_one_of_two_replicas_starts_a_vm_once_the_other_is_surely_off(end, force):
    getattr((cluster := stopped_on_two()).members, end)("r1n1")
    cluster.sleep(3)
    assert not forget(cluster, "r1n1", force=force)["stranded"]
    assert cluster.do("start", "web")["node"] == "r1n2"


def test_the_root_forgets_no_copy_between_the_pieces_of_a_whole_sync(monkeypatch):
    monkeypatch.setattr(records, "_RECORDS_PER_SYNC", 1)
    cluster, counts, on_sync = VmCluster(racks(1, 1), cpus=4), [], VmDirectory.on_sync
    for name in "ab":
        cluster.do("create", name)

    def count_copies(directory, sync):
        on_sync(directory, sync)
        counts.append(len(directory.only_on(["r1n1"])))

    monkeypatch.setattr(VmDirectory, "on_sync", count_copies)
    cluster.scheduler_hosts["r1n1"].scheduler.vms.records.send_full_sync()
    cluster.sleep(1)
    assert counts == [2, 2]
