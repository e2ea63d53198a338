"""Stride scheduling, on classes that use every time slice that they are given."""

from pytest import approx  # noqa: PT013

from rackbank.banking.stride import StrideScheduler
from rackbank.banking.weights import Controls

TURN_S = 0.01


def usage(scheduler, wanted, turns=1000):
    used, total = dict.fromkeys(wanted, 0.0), dict.fromkeys(wanted, 0.0)
    for _ in range(turns):
        stopped = scheduler.next_slice(TURN_S, used, wanted).stopped
        used = {name: TURN_S * cpus * (name not in stopped) for name, cpus in wanted.items()}
        total = {name: total[name] + used[name] for name in total}
    return {name: seconds / (turns * TURN_S) for name, seconds in total.items()}


def scheduler(cpus, quotas=()):
    made = StrideScheduler(cpus)
    made.controls = Controls({"a": 0.75, "b": 0.25}, dict(quotas))
    return made


def test_classes_share_the_nodes_cpus_by_weight():
    assert usage(scheduler(0.4), {"a": 1, "b": 1}) == approx({"a": 0.3, "b": 0.1}, abs=0.005)


def test_what_a_quota_denies_goes_to_the_others():
    shares = usage(scheduler(1, {"a": 0.2}), {"a": 1, "b": 1})
    assert shares == approx({"a": 0.2, "b": 0.8}, abs=0.005)


def test_a_class_that_slept_does_not_take_back_all_that_it_missed():
    made = scheduler(1)
    assert usage(made, {"a": 0, "b": 1})["b"] == approx(1)
    assert usage(made, {"a": 1, "b": 1}, turns=100)["b"] == approx(0.25, abs=0.03)


def test_a_ceiling_lets_a_short_command_through_and_holds_a_long_one():
    made = StrideScheduler(4)
    made.controls = Controls({"a": 1.0}, {}, {"a": 0.5})
    assert usage(made, {"a": 2}, turns=25)["a"] == approx(2)
    assert usage(made, {"a": 2})["a"] == approx(0.5, abs=0.02)


def test_the_smallest_quotas_hold():
    shares = usage(scheduler(1, {"a": 0.002}), {"a": 1, "b": 0}, turns=50_000)
    assert shares["a"] == approx(0.002, rel=0.02)
