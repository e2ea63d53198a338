"""`half_life` and `max_over` through the whole protocol, with failures."""

import pytest
from pytest import approx  # noqa: PT013

from benchmarks.simulated import past_use as cases
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.tree.children import LINGER_PERIODS
from rackbank.hierarchy.wire.local import Explain, GetShares
from tests.simulated import PERIOD, racks, settled

USERS = 'half_life = "1h"\nclasses."{user}".share = 1\n'
AVERAGED = 'classes."{user}" = { max = 4, max_over = "1m" }\n'
ONE, FOUR = {"/r1": "r1n1"}, racks(2, 2)


def usage(cluster, seconds):
    before = cluster.world.used()
    cluster.run(seconds / PERIOD)
    return {name: (s - before.get(name, 0)) / seconds for name, s in cluster.world.used().items()}


def after_a_hog(layout=FOUR, policy=USERS, hog="ana", seconds=60):
    cluster = settled(layout, policy=policy)
    cluster.demand(hog, 8)
    usage(cluster, seconds)
    return cluster


def explained(cluster, name):
    return cluster.ask(cluster.running()[-1], Explain(name)).data


def held_back(cluster):
    return cluster.seats(cluster.manager("/"))["/"].budget_controller.held_back()


def restart_all(cluster, down_s=0.0, end="stop"):
    for name in cluster.hosts:
        getattr(cluster.members, end)(name)
    cluster.run(down_s / PERIOD or 1)
    for name in reversed(cluster.hosts):
        cluster.members.start(name)


def used(cluster, name):
    """The class's decayed usage at the root."""
    ledger = cluster.seats(cluster.manager("/"))["/"].budget_controller._past.ledger
    return ledger.accounts[name].as_of(cluster.now).used


@pytest.mark.parametrize("fault", cases.FAULTS)
@pytest.mark.parametrize("case", cases.CASES)
def test_the_three_cases_hold_through_failures(case, fault):
    assert cases.shares(case, fault, nodes=2) == approx(cases.CASES[case].expected, abs=2)


@pytest.mark.parametrize("fault", cases.FAULTS)
def test_a_burst_lasts_as_long_as_its_bucket_and_then_the_max_holds_steady(fault):
    # 8 CPUs for 120 s, drained at 32 - 8.
    seconds, held = cases.burst(fault, max_cpus=8, over_s=120, nodes=2)
    assert seconds == approx(40, abs=1.5)
    assert (min(held), max(held)) == approx((8, 8), rel=0.03)


def test_a_hog_and_a_newcomer_ease_to_even_shares_in_about_the_time_explained():
    cluster = after_a_hog(ONE, USERS.replace("1h", "1m"), seconds=240)
    cluster.demand("bo", 8)
    usage(cluster, 2)
    ana = explained(cluster, "ana")
    assert (ana["limit"], ana["past_use_factor"]) == ("past_use", approx(0.5, abs=0.03))
    assert ana["usage"] == approx(ana["target"], rel=0.05)
    assert "multiplies its share by 0.5" in ana["text"]
    assert held_back(cluster) == {"ana": "past_use"}
    usage(cluster, ana["past_use_s"])
    assert explained(cluster, "ana")["past_use_factor"] == approx(0.9, abs=0.03)
    usage(cluster, 200)
    assert usage(cluster, 2) == approx({"ana": 4, "bo": 4}, rel=0.02)
    assert "little or no difference" in explained(cluster, "ana")["text"]
    assert not held_back(cluster)


def test_past_use_works_within_a_lab_and_leaves_other_labs_alone():
    policy = 'classes.bio.half_life = "1h"\nclasses."bio/{user}".share = 1\nclasses.chem.share = 1'
    cluster = after_a_hog(policy=policy, hog="bio/ana", seconds=150)
    for name in ("bio/bo", "chem"):
        cluster.demand(name, 8)
    usage(cluster, 3)
    assert usage(cluster, 1) == approx({"bio/ana": 3.2, "bio/bo": 12.8, "chem": 16}, abs=0.2)


def test_a_crowd_of_idle_shells_changes_nothing():
    cluster = after_a_hog(ONE, seconds=150)
    for number in range(30):
        cluster.demand(f"u{number}", 0.003)
    cluster.demand("bo", 8)
    usage(cluster, 3)
    got = usage(cluster, 1)
    assert (got["ana"], got["bo"], got["u7"]) == approx((1.6, 6.3, 0.003), rel=0.05)


def test_static_mode_follows_past_use_too():
    cluster = after_a_hog(seconds=150)
    cluster.publish("r1n1", "mode", 1, Modes("static").text())
    cluster.demand("bo", 8)
    usage(cluster, 3)
    assert usage(cluster, 1) == approx({"ana": 6.4, "bo": 25.6}, abs=0.4)


def test_observe_mode_counts_usage_and_holds_nobody_back():
    cluster = settled(ONE, policy=USERS)
    cluster.publish("r1n1", "mode", 1, Modes("observe").text())
    cluster.demand("ana", 8)
    usage(cluster, 60)
    cluster.demand("bo", 8)
    assert usage(cluster, 2) == approx({"ana": 4, "bo": 4})
    assert "would multiply its share by 0.5" in explained(cluster, "ana")["text"]
    assert not held_back(cluster)


def test_in_a_cluster_of_one_rack_the_ledger_outlives_the_root():
    cluster = after_a_hog(racks(1, 5))
    cluster.demand("ana", 0)
    usage(cluster, 20)
    before = used(cluster, "ana")
    cluster.members.kill(cluster.manager("/"))
    usage(cluster, 10)
    assert used(cluster, "ana") == approx(before, rel=0.01)


def test_an_idle_hog_is_told_what_would_happen():
    cluster = after_a_hog(seconds=150)
    cluster.demand("ana", 0)
    cluster.demand("bo", 8)
    usage(cluster, 3)
    assert "would multiply its share by 0.5" in explained(cluster, "ana")["text"]
    assert explained(cluster, "never-seen")["past_use_factor"] == 2


@pytest.mark.parametrize("layout", [ONE, FOUR])
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_usage_decays_while_every_member_is_down(layout, end):
    cluster = after_a_hog(layout, USERS.replace("1h", "5m"))
    cluster.demand("ana", 0)
    usage(cluster, 1 if end == "stop" else 20)
    before = used(cluster, "ana")
    restart_all(cluster, 590, end)
    usage(cluster, 10)
    assert used(cluster, "ana") == approx(before / 4, rel=0.01)


def test_a_root_without_a_copy_is_given_one():
    cluster = after_a_hog()
    cluster.demand("ana", 0)
    usage(cluster, 65)
    before, root = used(cluster, "ana"), cluster.manager("/")
    for name in cluster.hosts:
        cluster.members.kill(name)
    cluster.members.wipe(root)
    cluster.members.start(root)
    cluster.periods_until(cluster.is_one_tree)
    for name in cluster.hosts.keys() - {root}:
        cluster.members.start(name)
    usage(cluster, 15)
    assert used(cluster, "ana") == approx(before, rel=0.01)


def test_a_partition_counts_nothing_twice_and_keeps_what_each_side_saw():
    cluster = after_a_hog(policy=USERS.replace("1h", "100d"))
    cluster.partition({"r2n1", "r2n2"})
    cluster.demand("bo", 8, "r1n[1-2]")
    cluster.demand("cy", 8, "r2n[1-2]")
    usage(cluster, 60)
    cluster.heal()
    usage(cluster, 20)
    truth = cluster.world.used()
    assert [used(cluster, n) / truth[n] for n in ("bo", "cy")] == approx([1, 1], abs=0.1)
    # For some periods the root counts r2's last report, in which ana had twice as much.
    assert used(cluster, "ana") == approx(truth["ana"], abs=8 * LINGER_PERIODS * PERIOD * 1.5)


@pytest.mark.parametrize("side", [{"r1n1"}, {"r2n2"}, {"r2n1", "r2n2"}])
def test_what_a_class_used_on_both_sides_of_partitions_is_added_once(side):
    cluster = after_a_hog(policy=USERS.replace("1h", "100d"), seconds=10)
    for _ in range(3):
        cluster.partition(side)
        usage(cluster, 40)
        cluster.heal()
        usage(cluster, 10)
    restart_all(cluster)
    usage(cluster, 10)
    assert 0.95 < used(cluster, "ana") / cluster.world.used()["ana"] < 1.01


@pytest.mark.parametrize("side", [{"r1n1"}, {"r2n1", "r2n2"}])
def test_a_bucket_lacks_what_both_sides_of_a_partition_drew(side):
    cluster = after_a_hog(policy=AVERAGED.replace("1m", "1h"), seconds=10)
    cluster.partition(side)
    usage(cluster, 60)
    cluster.heal()
    usage(cluster, 10)
    drawn = 4 * 3600 - explained(cluster, "ana")["allowance_s"]
    assert 0.93 < drawn / (cluster.world.used()["ana"] - 4 * 80) < 1.02


def test_idle_users_are_not_sent_again():
    cluster = settled(FOUR, policy=USERS.replace("1h", "1m"))
    for number in range(50):
        cluster.demand(f"u{number}", 1, "r1n1")
    usage(cluster, 5)
    for number in range(1, 50):
        cluster.demand(f"u{number}", 0, "r1n1")
    usage(cluster, 5)
    root = cluster.manager("/")
    address = cluster.seats(root)["/"].info.successors[0]
    ledger = cluster.members.transport.by_address[address].member._membership.ledger
    serial = ledger.serial
    usage(cluster, 5)
    assert (len(ledger.accounts), [*ledger.rows(cluster.now, serial)]) == (50, ["u0"])


def test_nothing_limits_a_class_whose_bucket_holds_anything():
    cluster = after_a_hog(policy=AVERAGED, seconds=1)
    assert usage(cluster, 3)["ana"] == approx(32)
    ana = explained(cluster, "ana")
    assert (ana["target"], ana["allowance_s"]) == approx((32, 240 - 4 * 28), abs=15)
    assert "of 4.0 CPU-minutes are left: about 5 seconds" in ana["text"]
    assert not held_back(cluster)
    usage(cluster, 8)
    (row,) = cluster.ask("r2n2", GetShares()).data["classes"]
    assert (row["target"], row["allowance_s"]) == (4, 0)
    assert "used up" in explained(cluster, "ana")["text"]
    assert held_back(cluster) == {"ana": "max"}


def test_an_idle_instance_refills_at_its_max():
    cluster = after_a_hog(ONE, AVERAGED, seconds=70)
    cluster.demand("ana", 0)
    usage(cluster, 30)
    assert explained(cluster, "ana")["allowance_s"] == approx(120, abs=5)
    assert explained(cluster, "bo")["allowance_s"] == 240


def test_a_lab_bursts_under_its_average_and_its_users_keep_their_own_max():
    policy = 'classes.bio = { max = 4, max_over = "1m" }\nclasses."bio/{user}".max = 10'
    cluster = after_a_hog(policy=policy, hog="bio/ana", seconds=0.5)
    cluster.demand("bio/bo", 8)
    usage(cluster, 6)
    assert usage(cluster, 2) == approx({"bio/ana": 10, "bio/bo": 10}, rel=0.03)
    usage(cluster, 12)
    assert usage(cluster, 2) == approx({"bio/ana": 2, "bio/bo": 2}, rel=0.03)


@pytest.mark.parametrize(
    ("edits", "cpus"),
    [
        ([AVERAGED + "classes.web.share = 3"], 4),
        ([AVERAGED.replace("4", "6")], 6),
        ([AVERAGED.replace(', max_over = "1m"', ""), AVERAGED], 4),
    ],
)
def test_a_new_policy_refills_no_bucket(edits, cpus):
    cluster = after_a_hog(policy=AVERAGED, seconds=15)
    for version, text in enumerate(edits, 2):
        cluster.publish("r1n1", "policy", version, text)
        assert max(usage(cluster, PERIOD)["ana"] for _ in range(8)) < 1.05 * cpus
    assert usage(cluster, 2)["ana"] == approx(cpus, rel=0.03)


def test_a_debt_outlasts_its_instance_and_the_root():
    cluster = settled(racks(1, 24), policy='classes."{user}".max = 0.1')
    cluster.run(0.1)  # So that the work runs for most of a period before the root hears of it.
    cluster.demand("ana", 8)
    usage(cluster, PERIOD)
    cluster.demand("ana", 0)
    usage(cluster, 1)
    cluster.members.kill(cluster.manager("/"))
    cluster.periods_until(cluster.is_one_tree)
    usage(cluster, 0.5)
    assert cluster.seats(cluster.manager("/"))["/"].budget_controller._past.debt_s("ana") > 0
