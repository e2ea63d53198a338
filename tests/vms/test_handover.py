"""A VM's life in the simulator, with a fault at each step of a hand-over."""

from dataclasses import replace

import pytest

from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import GetGuests
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import G, Refused, need
from tests.simulated import racks
from tests.vms.cluster import ROOT, VmCluster, on

SOURCE, TARGET = "r2n2", "r3n2"


@pytest.fixture
def cluster():
    cluster = VmCluster(racks(3, 3), cpus=2)
    cluster.via = "r1n3"
    assert cluster.do("create", "v", **on(SOURCE))["state"] == "running"
    return cluster


def where(cluster):
    vm = cluster.vms()["v"]
    return vm["state"], vm["node"], cluster.monitors.running("v")


def migrate_until_in_doubt(cluster):
    replies = cluster.begin("migrate", "v", **on(TARGET))
    cluster.step_until(lambda: cluster.record(SOURCE, "v").target)
    return replies


def test_a_whole_life_leaves_nothing_behind(cluster):
    for verb, fields, expected in [
        ("migrate", on(TARGET), ("running", TARGET, [TARGET])),
        ("pause", {}, ("paused", TARGET, [])),
        ("migrate", on(SOURCE), ("paused", SOURCE, [])),
        ("unpause", {}, ("running", SOURCE, [SOURCE])),
        ("suspend", {}, ("suspended", SOURCE, [])),
        ("resume", on("r1n1"), ("running", "r1n1", ["r1n1"])),
        ("shutdown", {}, ("stopped", "r1n1", [])),
        ("start", {}, ("running", "r1n1", ["r1n1"])),
    ]:
        cluster.do(verb, "v", **fields)
        assert where(cluster) == expected
        guests = [each["host"] for each in cluster.ask("r1n2", GetGuests()).data["guests"]]
        is_live = expected[0] in ("running", "paused")
        assert guests == [lease.node for lease in cluster.vm_leases()] == [expected[1]] * is_live
    cluster.do("destroy", "v")
    assert cluster.vms() == {}
    cluster.sleep(10)
    assert cluster.leftovers() == []


def test_a_vms_record_is_on_three_disks_in_three_racks(cluster):
    replicas = cluster.vms()["v"]["holders"]
    assert {name[:2] for name in replicas if cluster.record(name, "v")} == {"r1", "r2", "r3"}


@pytest.mark.parametrize("victim", [SOURCE, "r1n1"])
def test_a_vm_outlives_its_agent_and_the_root_however_long_they_are_away(cluster, victim):
    cluster.members.kill(victim)
    cluster.sleep(120)
    state = "unreachable" if victim == SOURCE else "running"
    assert where(cluster) == (state, SOURCE, [SOURCE])
    with pytest.raises(Refused, match="already a VM"):
        cluster.do("create", "v")
    cluster.members.start(victim)
    cluster.sleep(5)
    assert cluster.do("migrate", "v", **on(TARGET))["node"] == TARGET


def test_nobody_but_the_operator_restarts_a_vm_and_then_its_old_instance_ends(cluster):
    cluster.do("pause", "v")
    cluster.partition([SOURCE])
    cluster.sleep(60)
    with pytest.raises(Refused, match="may be running on r2n2"):
        cluster.do("start", "v")
    with pytest.raises(Refused, match="only root"):
        cluster.do("start", "v", force=True)
    node = cluster.do("start", "v", force=True, user=ROOT)["node"]
    cluster.heal()
    cluster.sleep(15)
    assert [guest.host.name for guest in cluster.monitors.guests.values()] == [node] != [SOURCE]


def test_only_one_side_of_a_partition_can_resume_a_vm(cluster):
    lone = cluster.do("suspend", "v")["holders"][0]
    side = [name for name in cluster.hosts if name[:2] == lone[:2]]
    other = next(name for name in cluster.hosts if name not in side)
    cluster.partition(side)
    cluster.sleep(15)
    with pytest.raises(Refused, match="must agree"):
        cluster.do("resume", "v", via=lone)
    assert cluster.do("resume", "v", via=other)["node"] not in side


@pytest.mark.parametrize("fault", ["kill", "crash", "partition", "restart the source"])
def test_a_migration_that_fails_halfway_leaves_the_vm_running_at_the_source(cluster, fault):
    replies = cluster.begin("migrate", "v", **on(TARGET))
    cluster.sleep(1.75)
    assert where(cluster)[0] == "migrating"
    if fault == "restart the source":
        cluster.members.kill(SOURCE)
        cluster.members.start(SOURCE)
    elif fault == "partition":
        cluster.partition([TARGET])
    else:
        (cluster.members.kill if fault == "kill" else cluster.schedulers.crash)(TARGET)
    with pytest.raises(Refused, match=r"stays on r2n2|restarted"):
        cluster.outcome(replies)
    cluster.heal()
    cluster.members.start(TARGET)
    cluster.sleep(25)
    assert where(cluster) == ("running", SOURCE, [SOURCE])
    assert len(cluster.monitors.guests) == len(cluster.vm_leases()) == 1


def test_outdated_memory_is_never_resumed_after_the_target_has_lost_its_disk(cluster):
    migrate_until_in_doubt(cluster)
    cluster.step_until(lambda: cluster.scheduler_hosts[TARGET].scheduler.vms.instances.busy)
    cluster.partition([TARGET])
    cluster.step_until(lambda: cluster.monitors.running("v") == [TARGET])
    cluster.schedulers.crash(TARGET)
    cluster.members.wipe(TARGET)
    cluster.heal()
    cluster.members.start(TARGET)
    cluster.sleep(25)
    assert where(cluster) == ("stopped", SOURCE, [])
    assert "r3n2 lost its state" in cluster.vms()["v"]["reason"]
    assert cluster.do("start", "v")["state"] == "running"


@pytest.mark.parametrize("has_run", [False, True])
def test_in_doubt_a_vm_stays_paused_at_the_source_until_the_target_answers(cluster, has_run):
    replies = migrate_until_in_doubt(cluster)
    if has_run:
        cluster.step_until(lambda: cluster.scheduler_hosts[TARGET].scheduler.vms.instances.busy)
    else:
        cluster.members.kill(TARGET)
    cluster.partition([TARGET])
    with pytest.raises(Refused, match="stands still"):
        cluster.outcome(replies)
    cluster.sleep(60)
    assert cluster.monitors.running("v") == [TARGET] * has_run
    cluster.heal()
    if not has_run:
        cluster.members.start(TARGET)
    cluster.sleep(15)
    node = TARGET if has_run else SOURCE
    assert where(cluster) == ("running", node, [node])
    assert len(cluster.monitors.guests) == 1


def test_the_operator_can_overrule_a_target_that_is_gone_for_good(cluster):
    migrate_until_in_doubt(cluster)
    (guest,) = (each for each in cluster.monitors.guests.values() if each.host.name == SOURCE)
    cluster.schedulers.crash(TARGET)
    cluster.sleep(20)
    assert "stands still" in cluster.vms()["v"]["reason"]
    cluster.do("start", "v", force=True, user=ROOT)
    assert guest.is_running


def test_a_vm_that_is_destroyed_by_force_ends_when_its_node_is_back(cluster):
    cluster.partition([SOURCE])
    cluster.sleep(10)
    assert "until it is back" in cluster.do("destroy", "v", force=True)["warnings"][0]
    cluster.members.kill("r1n1")
    cluster.sleep(100)
    cluster.members.start("r1n1")
    cluster.heal()
    cluster.sleep(60)
    assert cluster.leftovers() == []


def test_replicas_that_stay_away_are_replaced(cluster):
    for _ in range(2):
        replicas = cluster.vms()["v"]["holders"]
        cluster.members.kill(gone := next(n for n in replicas if n not in (SOURCE, cluster.via)))
        cluster.sleep(375)
        assert len({*cluster.vms()["v"]["holders"]} - {gone}) == 3
    cluster.do("suspend", "v")
    assert cluster.do("resume", "v")["state"] == "running"


def test_a_node_that_cant_launch_a_vm_is_passed_over_and_if_all_cant_nothing_is_left():
    cluster = VmCluster(racks(1, 3), cpus=2)
    cluster.monitors.faults = dict.fromkeys(cluster.hosts, IoFailure("no QEMU"))
    with pytest.raises(Refused, match=r"on r1n., r1n., r1n.: no QEMU"):
        cluster.do("create", "v")
    cluster.sleep(10)
    assert cluster.leftovers() == []
    del cluster.monitors.faults["r1n3"]
    assert cluster.do("create", "v")["node"] == "r1n3"


def test_two_who_ask_for_one_name_at_once_get_one_vm(cluster):
    both = [cluster.begin("create", "w", via=via) for via in ("r1n2", "r3n1")]
    cluster.sleep(3)
    assert sorted(isinstance(replies[0], dict) for replies in both) == [False, True]


def test_a_vms_lease_is_its_cores_or_a_whole_node_and_is_never_preempted():
    policy = "[classes.a]\nshare = 1\n[classes.b]\nshare = 99\npreempt_after = 1\n"
    cluster = VmCluster(racks(1, 1), policy, cpus=2)
    cluster.do("create", "v", spec={"cores": 8})
    assert cluster.vm_leases()[0].size.millicores == 2000
    job = cluster.submit(need("b"), 2)
    cluster.sleep(60)
    assert (cluster.job(job)["running"], cluster.monitors.running("v")) == (0, ["r1n1"])


def test_a_vm_waits_for_its_share_of_a_full_cluster_and_says_why_if_that_takes_too_long():
    cluster = VmCluster(racks(1, 2), cpus=1)
    cluster.submit(need("c"), 100, 20)
    cluster.sleep(1)
    with pytest.raises(Refused, match="work has to end"):
        cluster.do("create", "v", wait_s=3)
    assert cluster.do("create", "v", wait_s=30)["state"] == "running"
    with pytest.raises(Refused, match="for its monitor, no node can ever hold"):
        cluster.do("create", "w", spec={"memory": 4 * G})


@pytest.mark.parametrize("verb", ["pause", "migrate", "call", "destroy", "suspend"])
def test_only_its_owner_and_root_reach_a_vm(cluster, verb):
    other = replace(USER, uid=1001)
    with pytest.raises(Refused, match="is user's"):
        cluster.do(verb, "v", user=other)
    assert cluster.vms(user=other)["v"]["disk"] is None
    cluster.do(verb, "v", user=ROOT)


def test_a_record_that_was_heard_of_but_never_stored_doesnt_outlast_a_reboot(cluster):
    cluster.members.agents[SOURCE].disk_full = True
    cluster.do("pause", "v")
    cluster.schedulers.crash(SOURCE)
    cluster.members.agents[SOURCE].disk_full = False
    cluster.members.start(SOURCE)
    cluster.sleep(5)
    assert where(cluster) == ("stopped", SOURCE, [])
    assert cluster.do("start", "v")["state"] == "running"


def test_a_vm_runs_on_when_its_node_finds_its_record_damaged(cluster):
    cluster.members.kill(SOURCE)
    cluster.scheduler_hosts[SOURCE].disk.vms.clear()
    cluster.members.start(SOURCE)
    cluster.sleep(60)
    assert where(cluster) == ("running", SOURCE, [SOURCE])


@pytest.mark.parametrize(("verb", "name"), [("migrate", "v"), ("create", "w")])
def test_a_vm_that_waits_for_room_can_be_destroyed(cluster, verb, name):
    cluster.do("create", "big", spec={"cores": 2}, **on(TARGET))
    waiting = cluster.begin(verb, name, wait_s=600, **on(TARGET))
    cluster.sleep(3)
    assert cluster.do("destroy", name)["state"] == "destroyed"
    with pytest.raises(Refused, match="ended meanwhile"):
        cluster.outcome(waiting)


def test_vms_that_cant_leave_a_drained_node_dont_keep_one_that_can():
    cluster = VmCluster(racks(1, 2), cpus=16)
    cluster.do("create", "big", spec={"millicores": 15_900}, **on("r1n1"))
    for number, millicores in enumerate([1000] * 10 + [50]):
        cluster.do("create", f"v{number}", spec={"millicores": millicores}, **on("r1n2"))
    cluster.publish("r1n1", "mode", 9, Modes("banking", drained=frozenset(["r1n2"])).text())
    cluster.seconds_until(lambda: cluster.monitors.running("v10") == ["r1n1"])


def test_a_vm_can_be_destroyed_by_force_although_its_replicas_are_gone():
    cluster = VmCluster(racks(1, 2), cpus=2)
    cluster.via = "r1n1"
    cluster.do("create", "v", **on("r1n2"))
    cluster.members.kill("r1n2")
    cluster.sleep(10)
    cluster.do("destroy", "v", force=True)
    cluster.members.start("r1n2")
    cluster.sleep(45)
    assert cluster.leftovers() == []


def test_start_waits_for_the_one_node_that_has_its_disk():
    cluster = VmCluster(racks(1, 2), cpus=1)
    cluster.do("create", "v", spec={"folder": "/" + "d" * 2047}, **on("r1n1"))
    cluster.do("suspend", "v")
    cluster.do("shutdown", "v", force=True)
    assert cluster.monitors.images == {}
    cluster.monitors.faults["r1n2"] = IoFailure("its folder isn't there")
    cluster.submit(need(**on("r1n1")), 1, 20)
    assert cluster.do("start", "v", wait_s=60)["node"] == "r1n1"


@pytest.mark.parametrize("via", [TARGET, "r1n3"])
def test_a_launch_that_outlives_its_agent_leaves_no_folder(cluster, via):
    cluster.do("destroy", "v")
    cluster.begin("create", "w", via=via, **on(TARGET))
    cluster.step_until(lambda: cluster.monitors.guests)
    cluster.members.kill(TARGET)
    cluster.members.start(TARGET)
    cluster.sleep(45)
    assert cluster.leftovers() == []
