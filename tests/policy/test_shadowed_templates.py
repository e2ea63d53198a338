"""A template beside one that takes every user."""

import pytest

from rackbank.common.errors import BadInput
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner

REST = '[classes.rest]\n[classes."rest/{user}"]\nmatch.users = ["*"]\n'
BIO = '[classes.bio]\n[classes."bio/{user}"]\nmatch.'


@pytest.mark.parametrize(
    "text",
    [f'{REST}{BIO}users = ["b*"]', f'{BIO}groups = ["bio*"]\n{REST}'],
    ids=["listed later", "by group"],
)
def test_a_glob_that_always_loses_is_refused(text):
    with pytest.raises(BadInput, match='never match, since "rest/'):
        parse_policy(text, "test")


@pytest.mark.parametrize("text", [f'{BIO}users = ["b*"]\n{REST}', f'{REST}{BIO}groups = ["bio"]'])
def test_an_entry_that_can_win_is_accepted(text):
    bo = Owner(Account(1001, "bo"), (Account(50, "bio"),))
    login = CgroupTree("/user.slice/user-1001.slice", owner=bo)
    found = CgroupMatcher(parse_policy(text, "test")).assign(CgroupTree("/user.slice", (login,)))
    assert [each.service_class for each in found.units] == ["bio/bo"]
