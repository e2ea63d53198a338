"""The limits that are planned for a node's cgroups."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rackbank.banking.memory import MIB, MemoryLimit, MemoryUse, memory_limits, plan_limits
from rackbank.policy.file import parse_policy

LAB, ANA, BO = (MemoryLimit(n, s * MIB) for n, s in (("lab", 1600), ("ana", 1000), ("bo", 1000)))


def use(held, *limits, in_force=None, original=None):
    sizes = (each and each * MIB for each in (in_force, original))
    return MemoryUse(limits or (ANA,), held * MIB, held * MIB, *sizes)


def planned(*uses):
    return [each.size and each.size / MIB for each in plan_limits(uses)]


def test_an_instance_has_its_templates_limit_and_its_parents_in_whole_pages():
    text = '[classes.lab]\nnode_memory_max = "50%"\n[classes."lab/{user}"]\nnode_memory_max = "1G"'
    limits = memory_limits(parse_policy(text, "test"), "lab/ana", 2**33 + 100)
    assert limits == (MemoryLimit("lab/ana", 2**30), MemoryLimit("lab", 2**32))


def test_a_limit_starts_above_what_is_held_and_only_tightens():
    assert planned(use(2000)) == [2250]
    assert planned(use(2200, in_force=2250)) == [2250]
    assert planned(use(1600, in_force=2250)) == [1800]
    assert planned(use(900, in_force=1800)) == [1000]
    assert planned(use(1000, in_force=1000)) == [1000]


def test_a_lower_original_stays():
    assert planned(use(10, original=500)) == [None]
    assert planned(use(10, original=1500)) == [1000]
    assert planned(use(1400, original=1500)) == [None]


def test_each_cgroup_of_a_class_may_have_what_the_others_leave():
    assert planned(use(300), use(100)) == [900, 700]
    assert planned(use(990, in_force=1000), use(0)) == [1000, 63]


def test_the_other_cgroups_of_a_full_class_get_only_what_a_shell_needs():
    large = MemoryLimit("lab", 64_000 * MIB)
    assert planned(use(64_000, large), *[use(0, large)] * 15)[1:] == [128] * 15


def test_a_user_who_is_over_leaves_others_their_own_limits_within_the_parents():
    plans = plan_limits([use(900, ANA, LAB), use(50, BO, LAB)])
    assert [(each.size / MIB, each.cause) for each in plans] == [(1000, ANA), (700, LAB)]


def test_small_changes_in_others_use_rewrite_nothing():
    assert planned(use(300, in_force=900), use(120, in_force=700)) == [900, 700]


@given(st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=1, max_size=30))
def test_no_plan_kills_and_the_next_plan_agrees(cgroups):
    uses = [use(held, ANA if is_ana else BO, LAB) for held, is_ana in cgroups]
    sizes = [each.size for each in plan_limits(uses)]
    assert all(size > each.needed for size, each in zip(sizes, uses, strict=True))
    uses = [replace(each, in_force=size) for size, each in zip(sizes, uses, strict=True)]
    assert [each.size for each in plan_limits(uses)] == sizes


@given(st.integers(2, 40), st.lists(st.integers(0, 39), max_size=60))
def test_cgroups_that_fill_their_limits_in_turn_stay_under_twice_the_classs(count, turns):
    uses = [use(0, LAB) for _ in range(count)]
    for turn in turns:
        uses = [replace(u, in_force=p.size) for u, p in zip(uses, plan_limits(uses), strict=True)]
        full = uses[turn % count].in_force
        uses[turn % count] = replace(uses[turn % count], held=full, needed=full)
    assert sum(each.held for each in uses) <= 2 * LAB.size + count * MIB
