"""The protocol between the agent and its child processes, and what those processes import."""

import socket
import subprocess
import sys

import msgpack
import pytest
import trio

from rackbank.agents.children.protocol import AgentConnection, encode
from rackbank.agents.jobs.children import ChildConnection, SolverDriver, stream_of
from rackbank.common.errors import OperationError
from rackbank.scheduling.events import SolvePlacement
from rackbank.scheduling.placement.problem import (
    CostModel,
    JobGroup,
    PlacementJob,
    PlacementNode,
    PlacementProblem,
    WaitingTasks,
)
from rackbank.scheduling.placement.solvers import solve
from rackbank.scheduling.resources import Resources
from tests.name_node import serving_hdfs

READ_AFTER_THE_FORK = """
import socket, sys
from rackbank.agents.children import spawner
spec = {"role": "storage_proxy", "operation": "stat", "source": sys.argv[1], "timeout_s": 9}
ours, theirs = socket.socketpair()
proxy = spawner._load_child_class(spec)(theirs, spec | {"environment": {}})
loaded = set(sys.modules)
proxy.run()
late = set(sys.modules) - loaded - set(sys.builtin_module_names)
print(spawner.AgentConnection(ours).receive()[0], *late)
"""


@pytest.fixture
async def ends():
    ours, theirs = socket.socketpair()
    with theirs:
        async with stream_of(ours) as stream:
            yield ChildConnection(stream, bytes_max=1000), theirs


async def test_a_child_gets_any_path_and_a_socket_and_the_agent_gets_only_valid_text(ends):
    child, agent = ends[0], AgentConnection(ends[1])
    with socket.socket(socket.AF_UNIX) as passed:
        await child.send("open", "/caf\udce9", passed=passed)
    assert agent.receive() == ("open", "/caf\udce9")
    with agent.take_socket() as received:
        assert received.family == socket.AF_UNIX
    agent.reply("error", "/caf\udce9 is missing", True)
    with pytest.raises(OperationError, match="is missing") as raised:
        await child.result()
    assert str(raised.value).encode().startswith(b"/caf")


@pytest.mark.parametrize("sent", [b"", b"\xc1", encode("result", bytes(2000)), encode("what")])
async def test_a_child_that_breaks_the_protocol_counts_as_ended(ends, sent):
    ends[1].sendall(sent)
    ends[1].shutdown(socket.SHUT_WR)
    with pytest.raises(EOFError):
        await ends[0].result()


def test_a_message_is_the_plain_array_that_runners_of_every_release_read():
    assert encode("evict", 2.5) == msgpack.packb(("evict", 2.5))


async def test_the_solver_process_gives_what_the_solver_does(nursery):
    size, job = (
        Resources(1000, 1 << 20),
        PlacementJob("job", 1, 0.0, [WaitingTasks(0, 1, 100, ("n1",))], []),
    )
    groups = [JobGroup(size, 1, ["n1"], [job])]
    problem = PlacementProblem(
        {"n1": PlacementNode("/r1", size, 0.0)}, groups, CostModel(1e8, 1e7, 3.0)
    )
    sender, receiver = trio.open_memory_channel(1)
    SolverDriver(nursery, sender.send_nowait).begin(SolvePlacement(7, problem))
    assert (await receiver.receive()).solution == solve(problem)


def test_a_proxy_imports_nothing_once_it_is_the_user():
    with serving_hdfs() as hdfs:
        command = [sys.executable, "-c", READ_AFTER_THE_FORK, f"{hdfs.url}/webhdfs/v1/d/x"]
        assert subprocess.check_output(command, text=True).split() == ["result"]


def test_the_metadata_server_keeps_the_name_that_running_vms_use_and_stays_small():
    code = "import sys, importlib; importlib.import_module(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "rackbank.agents.vms.inside.window"]
    assert {"httpx", "trio"}.isdisjoint(subprocess.check_output(command, text=True).split())
