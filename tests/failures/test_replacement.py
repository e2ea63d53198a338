import random

import pytest

from rackbank.common.errors import BadInput
from rackbank.sims.cluster.network import NetworkConditions
from tests.simulated import POLICY, Simulated, racks, rows, settled

ROWS = rows()


@pytest.mark.parametrize("domain", ["/", "/w2", "/w2/r2"])
def test_a_dead_manager_is_replaced_within_four_periods_at_a_higher_term(domain):
    cluster = settled(ROWS)
    dead, term = cluster.manager(domain), cluster.term(domain)
    cluster.members.kill(dead)
    cluster.run(4)
    cluster.assert_one_tree()
    assert cluster.term(domain) == term + 1
    assert cluster.states()[dead] == "dead"


def test_one_failure_moves_only_that_members_seats():
    cluster = settled(ROWS)
    dead = cluster.manager("/")
    seats, before = cluster.members.agents[dead].member.seats, len(cluster.members.manager_changes)
    cluster.members.kill(dead)
    cluster.run(20)
    assert sorted(s.domain for s in cluster.members.manager_changes[before:]) == sorted(seats)


def test_shares_hold_while_the_root_is_replaced():
    cluster = settled(racks(4, 25))
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.demand("c", 8, "r2n[1-25],r3n[1-5]")
    cluster.run(10)
    cluster.members.kill(cluster.manager("/"))
    assert max(cluster.error() for _ in range(12)) < 1


def test_status_works_from_the_last_member_at_every_moment():
    cluster = settled(racks(2, 2))
    last = next(name for name in cluster.hosts if not cluster.members.agents[name].member.seats)
    for name in cluster.hosts.keys() - {last}:
        cluster.members.kill(name)
    for _ in range(20):
        states = cluster.states(last)
        assert [name for name, state in states.items() if state == "alive"] == [last]
        cluster.run(1)
    assert cluster.manager("/") == last


def test_status_asks_a_silent_managers_successors():
    cluster = settled(racks(3, 5))
    root = cluster.manager("/")
    rack = next(domain for domain in racks(3, 5) if cluster.manager(domain) != root)
    silent = cluster.manager(rack)
    cluster.members.pause(silent, 10)
    began = cluster.now
    states = cluster.states(root)
    assert cluster.now - began < 0.3
    assert states.keys() == cluster.hosts.keys()
    assert states[silent] == "suspect"


def test_the_dead_stay_listed_after_their_manager_dies_too():
    cluster = settled(racks(2, 6))
    first = next(n for n in ("r2n6", "r2n5") if n != cluster.manager("/r2"))
    cluster.members.kill(first)
    cluster.run(6)
    second = cluster.manager("/r2")
    cluster.members.kill(second)
    cluster.run(6)
    assert {name for name, state in cluster.states().items() if state == "dead"} == {first, second}


def test_the_members_of_a_dead_rack_are_named_or_counted():
    cluster = settled(racks(3, 80), encrypted=False)
    rack = next(d for d in racks(3, 80) if cluster.manager(d) != cluster.manager("/"))
    for name, host in cluster.hosts.items():
        if host.location == rack:
            cluster.members.kill(name)
    for _ in range(2):
        status = cluster.status(cluster.manager("/"))
        assert len(status["members"]) + status["unlisted"] == 240
        cluster.run(10)


def test_a_manager_that_stops_is_replaced_at_once_and_listed_as_left():
    cluster = settled(ROWS)
    leaver = cluster.manager("/")
    cluster.members.stop(leaver)
    cluster.run(1)
    cluster.assert_one_tree()
    assert cluster.states()[leaver] == "left"


@pytest.mark.parametrize("fault", ["restart", "pause"])
def test_a_returning_member_does_not_take_its_seat_back(fault):
    cluster = settled(ROWS)
    away = cluster.manager("/")
    if fault == "pause":
        cluster.members.pause(away, 4)
    else:
        cluster.members.kill(away)
        cluster.world.clock.at(cluster.now + 4, cluster.members.start, away)
    cluster.run(7)
    successor = next(name for name in cluster.members.managers_of("/") if name != away)
    cluster.run(10)
    cluster.assert_one_tree()
    assert cluster.manager("/") == successor
    assert not cluster.members.agents[away].member.seats


def test_ten_percent_loss_deposes_nobody_and_declares_nobody_dead():
    cluster = settled(racks(3, 10), encrypted=False)
    seatings = list(cluster.members.manager_changes)
    tables = [seat.children for name in cluster.hosts for seat in cluster.seats(name).values()]
    cluster.world.network.conditions = NetworkConditions(loss=0.1, delay_s=0.002, jitter_s=0.002)
    for _ in range(400):
        cluster.run(1)
        assert not any(child.gone for table in tables for child in table.by_key.values())
    assert cluster.members.manager_changes == seatings


def kill_with_successors(cluster, domain):
    info = cluster.seats(cluster.manager(domain))[domain].info
    dead = [n for n, h in cluster.hosts.items() if h.address in (info.address, *info.successors)]
    for name in dead:
        cluster.members.kill(name)
    return dead


@pytest.mark.parametrize(
    ("layout", "domain"),
    [(racks(3, 8), "/r2"), (racks(6, 3), "/"), (rows(2, 6, 3), "/w2"), (racks(1, 40), "/r1")],
)
def test_a_manager_that_dies_with_all_its_successors_is_replaced(layout, domain):
    cluster = settled(layout)
    term = cluster.term(domain)
    assert len(kill_with_successors(cluster, domain)) == 4
    cluster.periods_until(cluster.is_one_tree, 14)
    cluster.run(2)
    cluster.assert_one_tree()
    assert cluster.term(domain) > term


@pytest.mark.parametrize("seed", range(5))
def test_survivors_find_each_other_with_no_seed_manager_or_successor_left(seed):
    cluster = Simulated(racks(1, 30), start=False, encrypted=False)
    rng, names = random.Random(seed), list(cluster.hosts)
    for name in names[:1] + rng.sample(names[1:], 29):
        cluster.members.start(name)
        cluster.run(0.3)
    cluster.run(6)
    kill_with_successors(cluster, "/r1")
    for name in names[:3] + rng.sample(names, 8):
        cluster.members.kill(name)
    cluster.periods_until(cluster.is_one_tree, 16)


def test_a_rack_that_dies_whole_with_the_root_is_listed_and_comes_back():
    cluster = settled(racks(3, 20))
    rack = cluster.hosts[cluster.manager("/")].location
    dead = [name for name, host in cluster.hosts.items() if host.location == rack]
    for name in dead:
        cluster.members.kill(name)
    cluster.periods_until(cluster.is_one_tree, 4)
    cluster.run(7)
    assert {name for name, state in cluster.states().items() if state == "dead"} == set(dead)
    cluster.members.start(dead.pop())
    cluster.run(8)
    cluster.assert_one_tree()
    assert {name for name, state in cluster.states().items() if state == "dead"} == set(dead)


def test_a_manager_that_is_back_before_it_is_missed_still_lists_the_dead():
    cluster = settled(racks(2, 6))
    dead = cluster.seatless("/r2")[-1]
    cluster.members.kill(dead)
    cluster.run(6.5)
    cluster.members.start(cluster.manager("/r2"))
    cluster.run(8)
    assert cluster.states()[dead] == "dead"


def crowded(layout, policy=POLICY):
    """Class c runs on a quarter of the nodes, so plain weights would be far from the policy."""
    cluster = settled(layout, policy=policy)
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.demand("c", 8, ",".join(list(cluster.hosts)[::4]))
    cluster.run(40)
    assert cluster.error() < 0.2
    return cluster


def test_a_crowded_min_holds_while_the_root_is_replaced():
    cluster = settled(
        racks(8, 10),
        policy='[classes.a]\n[classes.b]\nshare = 9\nnode_min = 0\n[classes.c]\nmin = "12%"',
    )
    cluster.demand("a", 8)
    cluster.demand("b", 8, "r[2-3]n[1-10]")
    cluster.demand("c", 8, "r[2-3]n[1-9]")
    cluster.run(40)
    assert cluster.seats(cluster.manager("/"))["/"].budget_controller.min_boosts()["c"] > 1.5
    cluster.members.stop(cluster.manager("/"))
    assert max(cluster.error() for _ in range(8)) < 0.5


@pytest.mark.parametrize("old", ["n2", "m1"])
def test_a_member_that_cannot_read_the_policy_is_last_in_line(old):
    def refuse(document):
        raise BadInput("unknown key")

    cluster = settled({"/r1": f"n1,n3,{old}"})
    cluster.members.stop(old)
    cluster.run(12)
    cluster.publish("n1", "policy", 2, '[classes."{user}"]')
    cluster.members.agents[old].release = "0.5.0"
    cluster.members.start(old)
    cluster.documents(old).add = refuse
    cluster.run(20)
    assert (cluster.manager("/"), cluster.states()[old]) == ("n1", "alive")
    cluster.members.kill("n1")
    cluster.run(20)
    assert cluster.manager("/") == "n3"


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_in_a_cluster_of_one_rack_the_min_boosts_outlive_the_root(end):
    cluster = settled(racks(1, 4), policy="[classes.a]\nmin = 15\n[classes.b]\nshare = 9")
    cluster.demand("a", 8, "r1n[2-3]")
    cluster.demand("b", 8)
    cluster.run(30)

    def boost():
        return cluster.seats(cluster.manager("/"))["/"].budget_controller.min_boosts().get("a", 1)

    before = boost()
    getattr(cluster.members, end)(cluster.manager("/"))
    cluster.periods_until(cluster.is_one_tree)
    assert before > 1.5
    assert boost() == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("layout", [racks(2, 2), racks(4, 1), rows(2, 2, 3)], ids=str)
def test_a_rolling_restart_leaves_no_seat_empty_and_moves_no_share(layout):
    cluster = crowded(layout)
    for name in cluster.hosts:
        cluster.members.stop(name)
        assert cluster.periods_until(cluster.is_one_tree) <= 0.3
        errors = [cluster.error() for _ in range(4)]
        cluster.members.start(name)
        assert max(*errors, *(cluster.error() for _ in range(5))) < 1, name


@pytest.mark.parametrize("layout", [racks(2, 2), racks(4, 1), rows(2, 2, 2)], ids=str)
def test_a_killed_agents_work_still_counts_while_it_is_replaced_and_restarted(layout):
    cluster = crowded(layout)
    for name in list(cluster.hosts)[:4]:
        cluster.members.kill(name)
        errors = [cluster.error() for _ in range(8)]
        cluster.members.start(name)
        assert max(*errors, *(cluster.error() for _ in range(8))) < 0.3, name


def test_a_manager_that_stays_dead_stops_counting():
    cluster = crowded(racks(2, 2))
    cluster.members.kill(cluster.manager("/"))
    cluster.run(16)
    assert cluster.seats(cluster.manager("/"))["/"].total.capacity == 3 * 8


def test_a_racks_own_manager_only_member_gets_its_seat_back_and_no_share_moves():
    cluster = crowded({f"/r{rack}": f"r{rack}n[1-4],m{rack}" for rack in (1, 2, 3)})
    assert [cluster.manager(f"/r{rack}") for rack in (1, 2, 3)] == ["m1", "m2", "m3"]
    cluster.members.kill("m2")
    assert max(cluster.error() for _ in range(8)) < 1
    assert cluster.manager("/r2") == "r2n1"
    cluster.members.start("m2")
    assert max(cluster.error() for _ in range(14)) < 1
    assert cluster.manager("/r2") == "m2"


@pytest.mark.parametrize("count", [2, 6])
def test_manager_only_members_that_start_together_are_handed_the_seats_with_no_gap(count):
    cluster = Simulated({f"/r{i}": f"r{i}n[1-3],m{i}" for i in range(count)}, start=False)
    for name, host in cluster.hosts.items():
        cluster.world.clock.at(4 if host.manager_only else 0, cluster.members.start, name)
    cluster.run(9)
    for _ in range(100):
        cluster.run(0.25)
        assert cluster.periods_until(cluster.is_one_tree) <= 0.3
    assert all(name.startswith("m") for name in cluster.hosts if cluster.seats(name))


def test_terms_go_on_rising_after_every_member_has_restarted():
    cluster = settled(racks(2, 3))
    for _ in range(3):
        cluster.members.start(cluster.manager("/"))
        cluster.run(8)
    before = {domain: cluster.term(domain) for domain in ("/", "/r1", "/r2")}
    cluster.members.wipe("r1n1")
    for name in cluster.hosts:
        cluster.members.start(name)
    cluster.run(12)
    assert all(cluster.term(domain) >= term for domain, term in before.items())
    assert before["/"] > 3
