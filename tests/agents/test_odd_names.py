"""Names from the directory that aren't UTF-8, as an old Latin-1 one has."""

from types import SimpleNamespace

import pytest

from rackbank.agents.jobs.service import _user_of
from rackbank.agents.notices import delivery
from rackbank.agents.processes.procfs import plain_name
from rackbank.common.errors import Failure
from rackbank.hierarchy.notices.messages import Notice
from rackbank.policy.owners import Account, Owner

RENE = "ren\udce9"


def caller(user, group):
    async def owner():
        return Owner(Account(1001, user), (Account(50, "bio"), Account(60, group)))

    return SimpleNamespace(uid=1001, gid=50, owner=owner)


async def test_a_job_carries_only_names_that_a_message_can_hold():
    user = await _user_of(caller("rené", RENE))
    assert (user.name, user.gids, user.groups) == ("rené", (50, 60), ("bio", ""))
    with pytest.raises(Failure, match="isn't UTF-8"):
        await _user_of(caller(RENE, "staff"))


def test_a_notice_reaches_no_user_whose_name_only_looks_the_same(monkeypatch):
    owners = {1: Owner(Account(1, RENE)), 2: Owner(Account(2, "ren\udce8"))}
    monkeypatch.setattr(delivery, "directory", SimpleNamespace(owner=owners.get))
    notice = Notice(plain_name(RENE), 1, "ren%E9", "max", "began", "")
    assert [uid for uid in owners if delivery._is_for(notice, uid)] == [1]
