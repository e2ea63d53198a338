"""The policy's `[jobs]` table and `preempt_after`."""

import pytest

from rackbank.clients import BadInput
from rackbank.policy.changes import changes_between, describe_change
from rackbank.policy.file import parse_policy
from tests.simulated import POLICY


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
def test_mistakes_are_named(text, words):
    with pytest.raises(BadInput, match=words):
        parse_policy(POLICY + text, "test")


def test_the_table_is_part_of_a_policy_and_of_its_changes():
    before, after = (parse_policy(POLICY + text, "test") for text in ("", "[jobs]\ngrace = 3"))
    assert before != after
    assert [*map(describe_change, changes_between(before, after))] == ["[jobs] grace 10 -> 3"]
