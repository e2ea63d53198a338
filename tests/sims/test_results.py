import functools
import json
import os

import pytest
from hypothesis import given
from pytest import approx  # noqa: PT013

from benchmarks.simulated.random_cases import case, score
from rackbank.banking.ideal import ideal_allocation
from rackbank.sims.algorithm import ALGORITHMS
from rackbank.sims.ideal import by_minimum_cut
from rackbank.sims.run import (
    algorithm_factory,
    errors_by_change,
    periods_to_settle,
    simulate,
    summarise,
)
from rackbank.sims.scenario.reader import built_in_scenarios, load_scenario, parse_scenario
from tests.banking import strategies
from tests.real import as_json, in_process, rackbank
from tests.simulated import POLICY

SMALL = f"""\
duration = 14
{POLICY}
[[nodes]]
names = "n[1-6]"
location = "/dc1"
fan_out = [3]
cpus = 8
[[demand]]
class = "a"
cpus = 8
[[demand]]
class = "b"
cpus = 99
[[demand]]
class = "c"
nodes = "n[5-6]"
cpus = 8
"""
FAULTS = """
[network]
loss = 0.05
duplicate = 0.01
delay = 0.001
jitter = 0.0005
[[faults]]
at = 3
kill = "manager:/"
[[faults]]
at = 6
restart = "n1"
[[faults]]
at = 7
pause = "n[2-3]"
seconds = 0.5
[[faults]]
at = 8
partition = "/dc1/r2"
[[faults]]
at = 11
heal = true
"""


@functools.cache
def built_in(name, algorithm="banking"):
    return simulate(load_scenario(name), algorithm_factory(algorithm))


def played(text, algorithm="banking"):
    return simulate(parse_scenario(text, "test"), algorithm_factory(algorithm))


@pytest.mark.parametrize(
    "name",
    [
        *(f"paper-{name}" for name in ("example", 1, 2, 3, 4)),
        pytest.param("paper-5", marks=pytest.mark.slow),
    ],
)
def test_the_papers_tests_settle_within_five_periods_and_end_within_a_fifth_of_a_point(name):
    for errors in errors_by_change(built_in(name)):
        assert periods_to_settle(errors) <= 5 * load_scenario(name).timing.manager_rounds
        assert errors[-1] < 0.2


def test_plain_weights_give_what_arithmetic_says():
    assert built_in("paper-example", "static").samples[-1].usage == approx({"a": 1.5, "b": 2.5})
    assert built_in("paper-2", "static").samples[-1].usage["c"] == approx(3)
    summary = summarise(built_in("paper-2", "static"))
    assert (summary.final_error, summary.settle_periods, summary.bytes_per_s) == (
        approx(7),
        None,
        0,
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS[2:])
def test_every_baseline_really_finds_the_ideal(algorithm):
    summary = summarise(built_in("paper-2", algorithm))
    assert summary.final_error < (1 if algorithm == "stride" else 0.2)
    assert summary.utilisation == approx(1)
    assert summary.bytes_per_s > 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_keeps_a_max(algorithm):
    text = SMALL.replace("share = 60", "share = 60\nmax = 12")
    assert played(text, algorithm).samples[-1].usage["a"] == approx(12, abs=0.4)


@pytest.mark.parametrize("algorithm", sorted({*ALGORITHMS} - {"static"}))
def test_every_algorithm_that_steers_ignores_a_loose_max_and_recovers_from_a_partition(algorithm):
    faults = '[[faults]]\nat = 0\npartition = "/dc1/r2"\n[[faults]]\nat = 4\nheal = true'
    outcome = played(SMALL.replace("share = 10", 'share = 10\nmax = "20%"') + faults, algorithm)
    assert outcome.samples[-1].usage["c"] == approx(4.8, abs=0.2)


ALL_SHARE = (
    SMALL.partition("[classes.a]")[0] + SMALL[SMALL.index("[[nodes]]") : SMALL.rindex("[[demand]]")]
)


@pytest.mark.parametrize("a", ["share = 8", "share = 1\nmin = 10", 'share = 1\nmin = "40%"'])
def test_classes_that_share_all_their_nodes_do_not_oscillate(a):
    text = ALL_SHARE.replace('class = "a"', 'at = 4.25\nclass = "a"')
    errors = errors_by_change(played(f"{text}[classes.a]\n{a}\n[classes.b]\nshare = 30"))[-1]
    assert periods_to_settle(errors) <= 5
    assert max(errors[8:]) < 0.2


def test_a_min_in_cpus_is_not_taken_against_one_node_at_a_cold_start():
    outcome = played(f"{ALL_SHARE}[classes.a]\nshare = 2\nmin = 10\n[classes.b]")
    assert [each.usage["b"] for each in outcome.samples[:6]] == approx([16] * 6, abs=0.1)


def test_under_bursts_the_long_run_error_is_under_half_that_of_plain_weights():
    banking, static = (
        summarise(built_in("bursty", name)).long_run_error for name in ALGORITHMS[:2]
    )
    assert banking < static / 2


@pytest.mark.parametrize("seed", range(2000, 2004))
def test_random_cases_settle_and_do_not_flap(seed):
    result = score(case(seed, nested=seed % 2))
    assert result.settling <= 8
    assert result.final < 1
    assert result.swing < 0.3


@pytest.mark.parametrize(("seed", "key"), [(19, 'min = "34%"'), (26, 'max = "11%"')])
def test_a_crowded_min_or_max_settles_after_the_load_shifts(seed, key):
    assert score(case(seed, first_class=key)).final < 0.3


def test_a_slow_link_delays_a_central_manager_which_carries_more_than_any_in_a_tree():
    text = built_in_scenarios()["paper-2"].read_text()
    slow = text.replace('"10M"', '"400K"')
    tree, central = (summarise(played(slow, name)) for name in ("banking", "reserves"))
    assert tree.final_error < 0.3
    assert central.mean_error > 1.2 * summarise(built_in("paper-2", "reserves")).mean_error
    assert central.bytes_per_s > 1.5 * tree.bytes_per_s


def test_a_change_in_mid_period_is_averaged_into_its_sample():
    outcome = played(SMALL + '[[demand]]\nat = 10.125\nclass = "c"\ncpus = 0', "static")
    (sample,) = (each for each in outcome.samples if each.t == 10.5)
    assert (sample.usage["c"], sample.ideal["c"]) == approx((1.6 / 4, 4.8 / 4))


def test_encryption_changes_only_the_speed():
    plain, encrypted = played(SMALL), played(SMALL + "[network]\nsealed = true")
    assert encrypted.samples[-1].usage == approx(plain.samples[-1].usage, abs=0.1)
    assert encrypted.busiest.bytes == approx(plain.busiest.bytes, rel=0.1)


@given(strategies.policies(), strategies.nodes)
def test_a_flow_solver_finds_the_same_ideal_as_trying_every_set(policy, nodes):
    by_flow = ideal_allocation(policy, nodes, by_minimum_cut)
    assert by_flow == approx(ideal_allocation(policy, nodes), abs=1e-4)


def test_the_json_is_as_promised_and_the_same_in_any_process(tmp_path):
    (path := tmp_path / "s.toml").write_text(SMALL + FAULTS)
    first, second, reseeded = (
        rackbank("sim", path, "--json", *flags, env=os.environ | {"PYTHONHASHSEED": seed}).stdout
        for seed, flags in (("1", []), ("2", []), ("1", ["--seed", 2]))
    )
    assert first == second != reseeded
    result = json.loads(first)
    assert [sample["t"] for sample in result["samples"]] == [t / 2 for t in range(1, 29)]
    assert result["samples"][-1]["capacity"] == 48
    assert result["samples"][-1]["ideal"] == {"a": 28.8, "b": 14.4, "c": 4.8}
    roots = [each for each in result["managers"] if each["domain"] == "/"]
    dead = [each for each in roots if each["t"] < 3][-1]
    successor = next(each for each in roots if each["t"] > 3)
    assert successor["t"] < 5
    assert successor["term"] > dead["term"]
    assert {each["domain"] for each in result["managers"]} == {"/", "/dc1", "/dc1/r1", "/dc1/r2"}
    assert result["faults"] == [
        {"t": 3, "action": "kill", "members": [dead["member"]]},
        {"t": 6, "action": "restart", "members": ["n1"]},
        {"t": 7, "action": "pause", "members": ["n2", "n3"]},
        {"t": 8, "action": "partition", "members": ["n4", "n5", "n6"]},
        {"t": 11, "action": "heal", "members": ["n4", "n5", "n6"]},
    ]


def test_algorithms_are_compared_in_a_table_and_a_chart(tmp_path):
    chart = tmp_path / "shares.png"
    flags = ["--algorithm", "static", "--algorithm", "banking", "--plot", chart]
    rows = [line.split() for line in rackbank("sim", "paper-1", *flags).stdout.splitlines()]
    assert ["c", "10.0%", "2.5%", "10.0%"] in rows
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert "--plot" in in_process("sim", "paper-1", "--plot", tmp_path / "x.gif", expect=2).stderr
    assert len(as_json("sim", "--list", run=in_process)["scenarios"]) == 12
