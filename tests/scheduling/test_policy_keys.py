import pytest

from rackbank.banking.policy.changes import changes_between, in_words
from rackbank.banking.policy.file import parse_policy
from rackbank.clients import BadInput
from rackbank.hierarchy.wire.messages import FIRST_RELEASE
from tests.simulated import POLICY, racks, settled


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[jobs]\nenable = true", 'jobs.enable: unknown key; did you mean "enabled"'),
        ("[job]\nenabled = true", 'job: unknown key; did you mean "jobs"'),
        ('[jobs]\nenabled = "yes"', "write true or false"),
        ("[[jobs]]\nenabled = true", "write a table"),
        ("[jobs]\nlost_after = 0", "at least 3"),
        ("preempt_after = -1", "classes.c.preempt_after"),
    ],
)
def test_slips_are_named(text, words):
    with pytest.raises(BadInput, match=words):
        parse_policy(POLICY + text, "test")


def test_the_table_is_part_of_a_policy_and_of_its_changes():
    before, after = (parse_policy(POLICY + text, "test") for text in ("", "[jobs]\ngrace = 3"))
    assert before != after
    assert [*map(in_words, changes_between(before, after))] == ["[jobs] grace 10 -> 3"]


def test_jobs_are_not_turned_on_while_a_member_of_the_first_release_runs():
    cluster = settled(racks(1, 3))
    cluster.members.agents["r1n3"].release = FIRST_RELEASE
    cluster.members.start("r1n3")
    cluster.run(6)
    reply = cluster.publish("r1n1", "policy", 2, POLICY + "[jobs]\nenabled = true")
    assert "knows nothing of jobs" in reply.text
