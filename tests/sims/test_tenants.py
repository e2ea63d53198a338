"""Accuracy for each class, caps, and kernels that weigh by threads, in the whole simulator."""

import statistics

import pytest
from pytest import approx  # noqa: PT013

from benchmarks.simulated import tenants
from benchmarks.simulated.common import run
from rackbank.common.errors import BadInput
from rackbank.sims.run import summarise


def usage(text, name, since=0.0):
    return [each.usage[name] for each in run(text).samples if each.t > since]


def cluster(classes, *loads, nodes=4, cpus=16, duration=20, kind="demand", more=""):
    tables = "".join(f"[[{kind}]]\n" + load.replace("; ", "\n") + "\n" for load in loads)
    machines = f'nodes = [{{ names = "n[1-{nodes}]", cpus = {cpus} }}]'
    return f"duration = {duration}\n{machines}\n{more}\n{classes.replace('; ', chr(10))}\n{tables}"


@pytest.mark.parametrize(("nested", "every_class"), [(True, ""), (False, "max = 8")])
def test_each_of_sixty_busy_classes_gets_its_own_due(nested, every_class):
    first, after_eight, final = tenants.errors_of(tenants.case(2000, 6, 64, nested, every_class))
    assert first > 30
    assert after_eight < 5
    assert final < 1.5


def test_the_summary_shows_a_small_class_that_is_far_from_its_due():
    text = cluster(
        "classes.big.share = 999; classes.small.share = 1",
        'class = "big"; cpus = 16',
        'class = "small"; cpus = 16; nodes = "n1"',
    )
    plain, banking = (summarise(run(text, name)) for name in ("static", "banking"))
    assert plain.final_error < 0.1
    assert (plain.worst_class, plain.final_relative_error) == ("small", approx(75, abs=1))
    assert banking.final_relative_error < 1.5


def test_work_under_its_max_starts_at_full_speed_on_any_node():
    text = cluster(
        "classes.a.max = 8",
        'class = "a"; cpus = 1; nodes = "n1"',
        'at = 5.1; class = "a"; cpus = 6; nodes = "n2"',
        'at = 8; class = "a"; cpus = 0',
        'at = 12.2; class = "a"; cpus = 8; nodes = "n1"',
    )
    samples = run(text).samples
    assert [each.usage["a"] for each in samples] == approx([each.ideal["a"] for each in samples])


def test_a_start_on_many_nodes_is_cut_at_the_next_grant_and_paid_back():
    text = cluster("classes.a.max = 8", 'at = 3; class = "a"; cpus = 16', duration=33)
    used = usage(text, "a", since=3)
    assert used[0] > 16
    assert max(used[2:]) <= 8.01
    assert statistics.fmean(used) == approx(8, rel=0.02)
    assert used[16:] == approx([8] * 44, rel=0.005)


def test_a_small_max_holds_on_many_nodes():
    used = usage(tenants.small_cap(0.2, 100, seconds=15), "scan", since=10)
    assert used == approx([0.2] * 10, rel=0.02)


def test_short_bursts_on_ever_other_nodes_do_not_escape_a_max():
    load = 'class = "a"; cpus = 4; busy = 0.3; idle = 3'
    text = cluster("classes.a.max = 2", load, nodes=30, cpus=4, duration=60, kind="bursts")
    assert 1 < statistics.fmean(usage(text, "a", since=20)) < 2.06


def test_a_parents_max_goes_to_the_child_that_can_use_it():
    text = cluster(
        'classes.lab.max = 12; classes."lab/a".share = 3; classes."lab/b".share = 1; '
        "classes.web.share = 15",
        'class = "lab/a"; cpus = 16; nodes = "n1"',
        'class = "web"; cpus = 16; nodes = "n1"',
        'class = "lab/b"; cpus = 16; nodes = "n[2-3]"',
    )
    for each in run(text).samples[-10:]:
        assert each.usage == approx(each.ideal, rel=0.03)


def test_a_child_with_no_share_soon_gets_what_its_sibling_leaves_of_a_max():
    text = cluster(
        'classes.lab.max = 8; classes."lab/a".share = 1; classes."lab/b".share = 0',
        'class = "lab/a"; cpus = 16',
        'class = "lab/b"; cpus = 16',
        'at = 8; class = "lab/a"; cpus = 0.25',
        duration=15,
    )
    assert usage(text, "lab/b")[-1] == approx(7, rel=0.02)


def test_a_class_with_a_max_of_nothing_leaves_the_others_their_shares():
    text = cluster(
        "classes.a.share = 3; classes.b.share = 1; classes.off = { share = 4, max = 0 }",
        'class = "a"; cpus = 16',
        'class = "b"; cpus = 16; nodes = "n[1-2]"',
        'class = "off"; cpus = 16; nodes = "n[1-2]"',
        duration=6,
    )
    assert usage(text, "b")[-1] == approx(16, rel=0.01)


def test_a_class_with_no_share_moves_nobody_when_it_starts_or_stops_on_an_idle_node():
    text = cluster(
        "classes.a.share = 1; classes.b.share = 1; classes.spare.share = 0",
        'class = "a"; cpus = 16; nodes = "n1"',
        'class = "a"; cpus = 4; nodes = "n[2-3]"',
        'class = "b"; cpus = 16; nodes = "n1"',
        'class = "b"; cpus = 6; nodes = "n2"',
        'at = 6; class = "spare"; cpus = 4; nodes = "n4"',
        'at = 10; class = "spare"; cpus = 0; nodes = "n4"',
        duration=14,
    )
    assert usage(text, "a", since=5) == approx([15] * 18, rel=0.01)


def test_shares_hold_beside_a_quota_while_a_class_with_no_share_uses_idle_cpus():
    text = cluster(
        "classes.a.share = 3; classes.b.share = 1; classes.spare.share = 0; classes.c.max = 2",
        'class = "a"; cpus = 16; nodes = "n1"',
        'class = "b"; cpus = 16; nodes = "n1"',
        'class = "c"; cpus = 4; nodes = "n[1-2]"',
        'class = "spare"; cpus = 1; nodes = "n4"',
        duration=10,
    )
    assert usage(text, "a")[-1] / usage(text, "b")[-1] == approx(3, rel=0.02)


@pytest.mark.parametrize("weights", ["per-cgroup", "per-thread"])
@pytest.mark.parametrize("seed", [2000, 2001, 2002])
def test_shares_hold_whatever_the_kernel_takes_a_weight_to_mean(seed, weights):
    assert tenants.points_of(tenants.threads_case(seed, weights))[0] < 1


def test_the_newer_rule_favours_many_threads_under_plain_weights():
    text = cluster(
        "classes.few.share = 1; classes.many.share = 99",
        'class = "few"; cpus = 2',
        'class = "many"; cpus = 128; threads = 2000',
        nodes=1,
        cpus=128,
        more='machines.weights = "per-thread"',
    )
    few = run(text, "static").samples[-1].usage["few"]
    assert few == approx(128 * 2 / (2 + 99 * 128), rel=0.01)
    assert run(text).samples[-1].usage["few"] == approx(1.28, rel=0.01)


def test_a_load_with_fewer_threads_than_cpus_is_refused():
    with pytest.raises(BadInput, match="a thread can use only one CPU"):
        run(cluster("classes.a = {}", 'class = "a"; cpus = 4; threads = 2'))
