"""Members that move, lose their disks, share a name, or are gone for good."""

import pytest

from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.wire.local import ForgetMembers
from tests.simulated import Simulated, racks, rows, settled


def listed(cluster, name):
    return [member for member in cluster.status()["members"] if member["name"] == name]


@pytest.mark.parametrize("who", ["node", "root"])
@pytest.mark.parametrize(
    "change",
    [
        {"address": "10.9.9.9:7440"},
        {"location": "/r3"},
        {"address": "10.9.9.9:1", "location": "/x/y"},
    ],
    ids=str,
)
@pytest.mark.parametrize("disk", ["kept", "empty"])
def test_a_member_that_moves_is_listed_once_where_it_now_is(who, change, disk):
    cluster = settled(racks(3, 4))
    name = cluster.manager("/") if who == "root" else cluster.seatless("/r2")[-1]
    (cluster.members.wipe if disk == "empty" else cluster.members.kill)(name)
    for key, value in change.items():
        setattr(cluster.hosts[name], key, value)
    cluster.members.start(name)
    cluster.run(20)
    cluster.assert_one_tree()
    cluster.members.kill(name)
    cluster.run(8)
    (member,) = listed(cluster, name)
    assert {key: member[key] for key in change} == change


@pytest.mark.parametrize("layout", [racks(2, 4), racks(4, 1)], ids=str)
def test_a_member_with_an_empty_disk_is_told_its_incarnation_and_given_the_history(layout):
    cluster = settled(layout)
    name = list(cluster.hosts)[-1]
    for version in (2, 3):
        cluster.publish("r1n1", "policy", version, f"[classes.v{version}]")
        cluster.members.start(name)
        cluster.run(6)
    cluster.members.wipe(name)
    cluster.members.start(name)
    cluster.run(6)
    agent = cluster.members.agents[name]
    assert agent.saved_state.incarnation == listed(cluster, name)[0]["incarnation"] == 4
    assert sorted(document.version for document in agent.documents) == [2, 3]


@pytest.mark.parametrize("twin", ["w1r1n4", "w1r2n4", "w2r2n4"])
def test_a_live_members_name_is_refused_in_any_rack_naming_both_addresses(twin):
    cluster = Simulated(rows(), start=False)
    cluster.hosts[twin].name = "w1r1n3"
    for name in cluster.hosts.keys() - {twin}:
        cluster.members.start(name)
    cluster.run(12)
    cluster.members.start(twin)
    cluster.run(14)
    reason = cluster.members.agents[twin].quit_reason
    assert cluster.hosts["w1r1n3"].address in reason
    assert cluster.hosts[twin].address in reason
    assert set(cluster.running()) == cluster.hosts.keys() - {twin}
    assert set(cluster.states().values()) == {"alive"}


def test_of_members_with_one_name_that_start_together_just_one_stays():
    cluster = Simulated(racks(2, 2), start=False)
    cluster.hosts["r2n2"].name = "r1n2"
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.run(14)
    assert len({"r1n2", "r2n2"} & set(cluster.running())) == 1


def test_a_new_member_joins_when_the_first_seed_is_long_dead_and_forgotten():
    cluster = Simulated(racks(2, 4), start=False)
    for name in list(cluster.hosts)[:-1]:
        cluster.members.start(name)
    cluster.run(8)
    cluster.members.kill("r1n1")
    cluster.run(200)
    cluster.ask("r1n2", ForgetMembers(("r1n1",)))
    seatings = list(cluster.members.manager_changes)
    cluster.members.start("r2n4")
    cluster.periods_until(cluster.is_one_tree, 2)
    assert cluster.members.manager_changes == seatings


def test_the_cluster_restarts_from_its_stored_peers_when_every_seed_is_dead():
    cluster = settled(racks(3, 4))
    for place, name in enumerate(cluster.hosts):
        (cluster.members.kill if place < 3 else cluster.members.start)(name)
    cluster.periods_until(cluster.is_one_tree, 12)


@pytest.mark.parametrize("layout", [racks(25, 40), racks(1, 1000)], ids=["racks", "flat"])
def test_a_thousand_members_that_start_at_once_form_one_tree(layout):
    cluster = Simulated(layout, encrypted=False)
    cluster.periods_until(cluster.is_one_tree, 6)
    cluster.assert_one_tree()


def test_the_forgotten_stay_forgotten_after_a_takeover_and_may_come_back():
    cluster = settled(racks(2, 6))
    dead, left = cluster.seatless("/r2")[-2:]
    cluster.members.kill(dead)
    cluster.members.stop(left)
    cluster.run(6)
    assert cluster.ask("r1n1", ForgetMembers((dead, left))).data == {"forgotten": [dead, left]}
    assert set(cluster.states()) == set(cluster.running())
    cluster.members.kill(manager := cluster.manager("/r2"))
    cluster.run(10)
    assert set(cluster.states()) == {manager, *cluster.running()}
    cluster.members.start(dead)
    cluster.run(3)
    assert cluster.states()[dead] == "alive"


def test_nobody_is_forgotten_if_one_is_alive_or_unknown():
    cluster = settled(racks(1, 4))
    cluster.members.kill("r1n4")
    cluster.run(6)
    assert 'member "r1n3" is alive' in cluster.ask("r1n1", ForgetMembers(("r1n4", "r1n3"))).text
    assert isinstance(cluster.ask("r1n1", ForgetMembers(("r1n4", "nobody"))), ErrorReply)
    assert cluster.states()["r1n4"] == "dead"


@pytest.mark.parametrize("nodes", [3, 70])
def test_a_dead_rack_is_forgotten_by_name_or_whole(nodes):
    cluster = settled(racks(2, nodes), encrypted=False)
    manager = cluster.manager("/r2")
    for name in [name for name in cluster.hosts if name.startswith("r2")]:
        cluster.members.kill(name)
    cluster.run(8)
    cluster.ask("r1n1", ForgetMembers((manager,)))
    status = cluster.status()
    assert len(status["members"]) + status["unlisted"] == 2 * nodes - 1
    cluster.ask("r1n1", ForgetMembers(domains=("/",)))
    status = cluster.status()
    assert (len(status["members"]), status["unlisted"]) == (nodes, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_member_that_takes_the_address_of_one_that_has_moved_is_no_duplicate(seed):
    cluster = settled(racks(3, 4), seed=seed)
    mover, newcomer = (
        cluster.hosts[cluster.seatless("/r2")[-1]],
        cluster.hosts[cluster.seatless("/r3")[-1]],
    )
    for host in (mover, newcomer):
        cluster.members.kill(host.name)
    mover.location, mover.address, newcomer.address = "/r1", "10.9.9.9:7440", mover.address
    for host in (mover, newcomer):
        cluster.members.start(host.name)
    cluster.run(12)
    assert cluster.running() == list(cluster.hosts)


def test_members_that_only_an_earlier_root_could_name_are_counted_until_forgotten():
    cluster = settled(racks(6, 2))
    for name in list(cluster.hosts)[:-2]:
        cluster.members.kill(name)
    cluster.run(20)
    assert cluster.status()["unlisted"] >= 4
    cluster.ask("r6n1", ForgetMembers(domains=("/",)))
    assert cluster.status()["unlisted"] == 0
