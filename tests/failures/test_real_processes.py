"""Faults on real agents, under real load, judged by the kernel's counters."""

import time
from pathlib import Path

import pytest

from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.clients import Cluster
from tests.real import (
    all_alive,
    cgroups_of,
    comes_to,
    eventually,
    in_process,
    managers,
    members,
    rackbank,
    root,
    states,
)

pytestmark = [pytest.mark.slow, pytest.mark.cgroups]
NODES = ["r1n1", "r1n2", "r2n1", "r2n2"]
POLICY = {"web": 6 / 7, "research": 1 / 7}
"""Research runs on one node of four, where plain weights would give it 3.6%."""


@pytest.fixture
def loads(up):
    _, loads = up("--period", 0.25)
    for node in NODES:
        loads.start("web", node)
    loads.start("research", root())
    loads.wait_until_running()
    comes_to(loads, POLICY, 0.02)
    yield loads
    assert loads.all_running(), "work was killed"


def test_a_killed_root_is_replaced_and_adopts_its_work_again_with_an_empty_disk(loads):
    dead, term = root(), managers()["/"]["term"]
    rackbank("dev", "kill", "manager:/")
    eventually(lambda: all_alive(but=[dead]) and states()[dead] == "dead")
    assert managers()["/"]["term"] > term
    for weight in weight_files(dead):
        weight.write_text("100")
    rackbank("dev", "start", dead, "--wipe")
    eventually(all_alive)
    assert members()[dead]["incarnation"] == 2
    comes_to(loads, POLICY, 0.02)


def test_a_stopped_root_is_replaced_and_declares_nobody_dead_when_it_wakes(loads):
    sleeper = root()
    rackbank("dev", "pause", sleeper, "--seconds", 2.5)
    eventually(lambda: all_alive() and root() not in (sleeper, None) and len(managers()) == 3)
    log = Cluster().folder / "members" / sleeper / "agent.log"

    def after_waking():
        return log.read_text().partition("event=paused")[2]

    eventually(lambda: "seat_given_up" in after_waking())
    assert "child_dead" not in after_waking()
    comes_to(loads, POLICY, 0.02)


def test_a_rolling_restart_keeps_every_seat_filled_and_the_shares_right(loads):
    before = loads.used_s()
    for node in NODES:
        rackbank("dev", "stop", node)
        # Weights are kept for five seconds, which a start beside the load can exceed.
        dismiss_cleanup(Cluster().folder / "members" / node)
        eventually(lambda node=node: all_alive(but=[node]) and states()[node] == "left")
        in_process("dev", "start", node)
        eventually(all_alive)
    used = {name: seconds - before[name] for name, seconds in loads.used_s().items()}
    assert used["research"] / sum(used.values()) == pytest.approx(POLICY["research"], abs=0.02)
    logs = [path.read_text() for path in Cluster().folder.glob("members/*/agent.log")]
    assert not any("manager_silent" in log for log in logs)


def test_weights_that_something_else_changes_are_put_back(loads):
    (web,) = (file for file in weight_files(root()) if file.parent.name == "class-web")
    web.write_text("2")
    eventually(lambda: int(web.read_text()) > 100)
    comes_to(loads, POLICY, 0.02)


def test_a_dev_cluster_rehearses_one_way_links_loss_and_a_move(up):
    up("--racks", 1, "--nodes", 3, "--managers", "--period", 0.25)
    eventually(lambda: root() == "r1m" and all_alive())
    seats = managers()
    assert "both ends" in rackbank("dev", "cut", "r1m", "--to", "manager:/r1", expect=2).stderr
    rackbank("dev", "cut", "r1n3", "--to", "manager:/r1")
    log = Cluster().folder / "members/r1n3/agent.log"
    eventually(lambda: "event=joined" in log.read_text().partition("manager_silent")[2])
    time.sleep(2)
    eventually(all_alive)
    assert managers() == seats
    rackbank("dev", "loss", 1)
    eventually(lambda: "dead" in states().values())
    rackbank("dev", "heal")
    rackbank("dev", "stop", "r1n2")
    rackbank("dev", "start", "r1n2", "--location", "/r9")
    eventually(lambda: all_alive() and len(members()) == 4 and "/r9" in managers())
    assert "did you mean" in rackbank("dev", "kill", "r1n33", expect=2).stderr
    assert "no domain" in rackbank("dev", "partition", "/r5", expect=2).stderr


def weight_files(node):
    cluster_id = ClusterFolder.open(Cluster().folder).configuration.id
    homes = (home for home in cgroups_of(cluster_id) if home.name.endswith(node))
    files = [file for home in homes for file in Path(home).glob("work/class-*/cpu.*")]
    weights = [file for file in files if file.name in ("cpu.weight", "cpu.shares")]
    assert weights
    return weights
