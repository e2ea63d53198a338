"""An agent outlasts a time without file descriptors."""

import errno
import resource

import pytest
import trio

from rackbank.agents import descriptors
from rackbank.clients import Jobs
from rackbank.common.errors import Failure
from tests.real import eventually, members


def test_only_work_that_a_shortage_ended_is_started_again(monkeypatch):
    async def work():
        try:
            raise OSError(codes.pop(0), "")
        except OSError:
            raise Failure("reworded") from None

    monkeypatch.setattr(descriptors, "RETRY_S", 0)
    codes = [errno.EMFILE, errno.ENFILE, errno.EIO, errno.EMFILE]
    with pytest.raises(Failure):
        trio.run(descriptors.retry_on_emfile, work)
    assert codes == [errno.EMFILE]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux has prlimit")
def test_an_agent_carries_on_once_it_has_descriptors_again(up):
    up("--racks=1", "--nodes=1")
    jobs, pid = Jobs(), members()["r1n1"]["pid"]
    log = jobs.folder / "members/r1n1/agent.log"
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        eventually(lambda: log.read_text().count("out_of_descriptors") >= 3)
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert eventually(members)["r1n1"]["pid"] == pid
    assert jobs.wait(jobs.submit("web", ["true"])["id"], 60)["succeeded"] == 1
