import random

import pytest

from rackbank.sims.cluster.network import NetworkConditions
from tests.simulated import PERIOD, Simulated, racks

LAYOUTS = {
    "one member": {"/default-rack": "n1"},
    "one rack": racks(1, 5),
    "racks": racks(4, 6),
    "all at the root": {"/": "n[1-6]"},
    "deep": {
        f"/dc{d}/row{w}/rack{r}": f"d{d}w{w}r{r}n[1-3]"
        for d in (1, 2)
        for w in (1, 2)
        for r in (1, 2)
    },
    "uneven": {"/": "top", "/a": "a[1-2]", "/a/b/c/d": "d[1-3]", "/a/b": "b1", "/x/y": "y[1-2]"},
    "sixteen levels": {"/x" * 16: "x[1-5]", "/x" * 15 + "/y": "y[1-5]", "/z": "z1"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_that_start_together_end_as_one_tree(layout):
    cluster = Simulated(LAYOUTS[layout])
    cluster.run(8)
    cluster.assert_one_tree()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_members_that_start_in_any_order_on_a_bad_network_end_as_one_tree(layout, seed):
    network = NetworkConditions(loss=0.1, duplicate=0.1, delay_s=0.01, jitter_s=0.01)
    cluster = Simulated(LAYOUTS[layout], seed=seed, network=network, start=False)
    rng = random.Random(seed)
    for name in cluster.hosts:
        cluster.world.clock.at(rng.uniform(0, 10 * PERIOD), cluster.members.start, name)
    cluster.run(30)
    cluster.world.network.conditions = NetworkConditions()
    cluster.run(2)
    cluster.assert_one_tree()


def test_members_that_each_began_alone_merge_when_the_seeds_come_up():
    cluster = Simulated(racks(5, 8), start=False)
    names = list(cluster.hosts)
    for name in names[3:]:
        cluster.members.start(name)
    cluster.run(10)
    assert len(cluster.members.managers_of("/")) == len(names) - 3
    for name in names[:3]:
        cluster.members.start(name)
    cluster.run(10)
    cluster.assert_one_tree()


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_in_which_each_knows_only_the_one_before_forms_one_tree(seed):
    cluster = Simulated(racks(3, 4), start=False)
    hosts, rng = list(cluster.hosts.values()), random.Random(seed)
    rng.shuffle(hosts)
    for before, host in zip([None, *hosts], hosts, strict=False):
        seeds = (before.address,) if before else ()
        cluster.world.clock.at(rng.uniform(0, 5), cluster.members.start, host.name, seeds)
    cluster.run(50)
    cluster.assert_one_tree()


@pytest.mark.parametrize("contact", ["d1w1r1n1", "d1w2r2n3", "d2w2r1n2"])
def test_a_member_joins_through_any_one_address_and_deposes_nobody(contact):
    cluster = Simulated(LAYOUTS["deep"] | {"/dc2/row2/rack2": "aaa,old"}, start=False)
    for name in cluster.hosts.keys() - {"aaa"}:
        cluster.members.start(name)
    cluster.run(10)
    seatings = list(cluster.members.manager_changes)
    cluster.members.start("aaa", (cluster.hosts[contact].address,))
    cluster.run(0.5)
    cluster.assert_one_tree()
    assert cluster.members.manager_changes == seatings


def test_the_first_member_of_a_new_row_is_given_its_seats():
    cluster = Simulated(racks(2, 2) | {"/row/rack": "new"}, start=False)
    for name in list(cluster.hosts)[:-1]:
        cluster.members.start(name)
    cluster.run(8)
    cluster.members.start("new")
    cluster.run(1)
    seats = cluster.members.agents["new"].member.seats
    assert {domain: seat.term for domain, seat in seats.items()} == {"/row": 1, "/row/rack": 1}


def test_manager_only_members_end_up_with_the_seats():
    cluster = Simulated({"/r1": "r1n[1-4],m1", "/r2": "r2n[1-4],m2", "/r3": "r3n[1-2]"})
    cluster.run(40)
    cluster.assert_one_tree()
    assert (cluster.manager("/r1"), cluster.manager("/r2")) == ("m1", "m2")
    assert cluster.manager("/") in ("m1", "m2")


def test_a_second_member_with_a_live_members_name_is_refused():
    cluster = Simulated(racks(1, 4), start=False)
    cluster.hosts["r1n4"].name = "r1n3"
    for name in ("r1n1", "r1n2", "r1n3"):
        cluster.members.start(name)
    cluster.run(8)
    cluster.members.start("r1n4")
    cluster.run(3)
    reason = cluster.members.agents["r1n4"].quit_reason
    assert cluster.hosts["r1n3"].address in reason
    assert cluster.hosts["r1n4"].address in reason


def test_a_settled_node_sends_one_report_and_gets_one_grant_each_period():
    cluster = Simulated(racks(3, 10))
    cluster.demand("a", 8)
    cluster.run(20.5)
    quiet = [name for name in cluster.hosts if not cluster.members.agents[name].member.seats]
    before = {name: cluster.hosts[name].link.messages for name in quiet}
    cluster.run(10)
    counts = sorted(cluster.hosts[name].link.messages - before[name] for name in quiet)
    assert counts[0] == counts[-6] == 20  # The root also probes the few that it remembers.
