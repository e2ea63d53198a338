"""The faults that an operator can write in a scenario."""

import pytest

from rackbank.clients import BadInput
from rackbank.sims.run import algorithm_factory, simulate
from rackbank.sims.scenario.reader import parse_scenario

CLUSTER = """
duration = 20
[classes.a]
[[nodes]]
names = "n[1-8]"
cpus = 1
location = "/"
fan_out = [3]
"""


def play(*faults, algorithm="banking"):
    text = CLUSTER + "".join(f"[[faults]]\n{fault}\n" for fault in faults)
    return simulate(parse_scenario(text, "test"), algorithm_factory(algorithm))


def seats_taken(outcome, after=5):
    return [(round(each.t), each.domain) for each in outcome.manager_changes if each.t >= after]


def test_a_manager_that_is_stopped_is_replaced_at_once_and_one_that_is_killed_after_a_while():
    assert seats_taken(play('at = 5\nstop = "manager:/r2"')) == [(5, "/r2")]
    assert seats_taken(play('at = 5\nkill = "manager:/r2"')) == [(6, "/r2")]


def test_one_cut_costs_no_seat_and_a_manager_that_reaches_nobody_loses_its_own():
    assert seats_taken(play('at = 5\ncut = "manager:/r2"\nto = "manager:/"')) == []
    assert (6, "/r2") in seats_taken(play('at = 5\ncut = "manager:/r2"'))


def test_loss_lasts_until_it_is_healed():
    assert len(seats_taken(play("at = 5\nloss = 1"))) >= 8
    assert seats_taken(play("at = 5\nloss = 1", "at = 5.5\nheal = true")) == []


def test_a_member_may_come_back_elsewhere_with_an_empty_disk():
    outcome = play('at = 5\nwipe = "n8"\nlocation = "/r9"', 'at = 9\nkill = "/r9"')
    assert (seats_taken(outcome), outcome.faults[1].members) == ([(5, "/r9")], ["n8"])


def test_a_baseline_takes_the_same_faults():
    outcome = play('at = 5\nstop = "n1"', 'at = 6\nwipe = "n1"', algorithm="static")
    assert [incident.members for incident in outcome.faults] == [["n1"], ["n1"]]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ('kill = "n1"\nto = "n2"', "to goes with cut"),
        ('cut = "n1"\nto = "/r7"', r"faults\[1\].to: there is no domain"),
        ('stop = "n1"\nlocation = "/x"', "location goes with restart or wipe"),
        ("loss = 2", "at most 1"),
    ],
)
def test_a_bad_fault_names_its_key(fault, message):
    with pytest.raises(BadInput, match=message):
        play(f"at = 1\n{fault}")
