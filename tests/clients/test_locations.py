"""The location services, through the command line and real agents."""

import json
import subprocess

import pytest
import trio

from rackbank.clients import AsyncLocations, Cluster, Locations, Move
from tests.real import COMMAND, all_alive, as_json, eventually, free_port, rackbank

SLURM = "SwitchName=top Switches=r[1-2]\nSwitchName=r1 Nodes=n[1-2]\nSwitchName=r2 Nodes=n3\n"


@pytest.fixture
def racks(tmp_path):
    (tmp_path / "topology.conf").write_text(SLURM)
    return tmp_path / "topology.conf"


def test_a_file_is_drawn_measured_and_exported_with_no_cluster(racks):
    drawn = "/\n|-- r1\n|   `-- n[1-2]\n`-- r2\n    `-- n3\n\n3 nodes in 2 racks\n"
    assert rackbank("topology", "show", racks).stdout == drawn
    assert as_json("topology", "show", racks)["nodes"][2] == {
        "name": "n3",
        "location": "/r2",
        "aliases": [],
    }
    assert rackbank("distance", "n1", "n3", "--topology", racks).stdout == "3\n"
    assert rackbank("nearest", "n[2-3]", "--to", "n3", "--topology", racks).stdout == "n3 0\nn2 3\n"
    assert as_json("distances", "n[1-2]", "--topology", racks)["rows"] == [[0, 1], [1, 0]]
    assert rackbank("topology", "export", racks).stdout == SLURM.replace("top", "root")
    assert (
        rackbank("topology", "script", "--topology", racks, "n3", "x").stdout
        == "/r2\n/default-rack\n"
    )
    assert 'no host "n4"' in rackbank("distance", "n1", "n4", "--topology", racks, expect=2).stderr


def test_a_scenario_may_name_a_topology_file(racks):
    (scenario := racks.with_name("s.toml")).write_text(
        'duration = 4\n[classes.a]\n[[nodes]]\ntopology = "topology.conf"\ncpus = 2\n'
    )
    result = as_json("sim", scenario)
    assert {seat["domain"] for seat in result["managers"]} == {"/", "/r1", "/r2"}
    assert result["samples"][0]["capacity"] == 6


@pytest.mark.slow
def test_an_agent_finds_itself_by_name_short_name_or_address(tmp_path):
    rackbank("init", "--cluster", folder := tmp_path / "cluster", "--period", 0.2)
    (racks := tmp_path / "racks.csv").write_text("a,/r1\nb.x.org,/r2\n127.0.0.3,/r3\n")
    port = free_port()

    def flags(name, host):
        own = [f"--name={name}", f"--state={tmp_path / name}", f"--address=127.0.0.{host}:{port}"]
        shared = [f"--cluster={folder}", f"--topology={racks}", f"--join=127.0.0.1:{port}"]
        return ["agent", "--manager-only", *own, *shared]

    assert "doesn't list this machine" in rackbank(*flags("d", 4), expect=2).stderr
    commands = [
        flags("a.x.org", 1),
        flags("b", 2),
        flags("c", 3),
        [*flags("d", 4), "--location=/r4"],
    ]
    agents = [subprocess.Popen([*COMMAND, *each]) for each in commands]
    try:
        wanted = {"a.x.org": "/r1", "b": "/r2", "c": "/r3", "d": "/r4"}
        eventually(
            lambda: (
                {m["name"]: m["location"] for m in Cluster(folder).status()["members"]} == wanted
            )
        )
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


@pytest.mark.slow
def test_blocks_guests_and_distances_survive_a_restart(up, tmp_path):
    up("--period", 0.2)
    (data := tmp_path / "data").mkdir()
    (data / "f").write_bytes(bytes(2500))
    rackbank("blocks", "add", data, "--as", "/d", "--block-size", "1K", "--node", "r2n2")
    Locations().add_blocks(data / "f", name="/d/f", offset=4096, encoding="2-of-3", node="r1n2")
    rackbank("guests", "add", "vm", "--alias", "10.8.0.1", "--node", "r2n2")
    rackbank("dev", "kill", "r2n2")
    rackbank("dev", "start", "r2n2")
    eventually(all_alive)
    expected = [
        {
            "file": "/d/f",
            "offset": 2048,
            "length": 452,
            "encoding": "replicated",
            "nodes": ["r2n2"],
        },
        {"file": "/d/f", "offset": 4096, "length": 2500, "encoding": "2 of 3", "nodes": ["r1n2"]},
    ]
    eventually(lambda: as_json("locate", "/d", "--range", "2K:")["blocks"] == expected)
    assert [rackbank("distance", "10.8.0.1", to).stdout for to in ("r2n2", "r1n1")] == [
        "0.5\n",
        "3.5\n",
    ]
    assert 0 < float(rackbank("distance", "vm", "r1n2", "--metric", "latency").stdout) < 1
    assert "stands for r1n2" in rackbank("guests", "add", "R1N2", expect=2).stderr
    drawn = rackbank("topology", "show").stdout
    assert (drawn.count("(managed by "), "vm  (guests of r2n2)" in drawn) == (3, True)

    (tmp_path / "hosts.csv").write_text("nfs1.x.org,/r2\n")
    (Cluster().folder / "locations.toml").write_text(
        f'topology = "{tmp_path}/hosts.csv"\n[storage."{data}"]\nserver = "nfs1"\n'
    )
    (block,) = Locations().get_block_info(str(data))
    assert Locations().nearest(["r1n1", "r2n1"], block.nodes[0])[0] == ("r2n1", 1)
    assert as_json("blocks", "remove", "/d", "--node", "r2n2")["blocks"] == 3
    rackbank("dev", "stop", "r2n2")
    eventually(lambda: all_alive(but=["r2n2"]))
    assert rackbank("nearest", "r2n2", "r1n1", "--to", "r2n1").stdout == "r1n1 3\nr2n2 1\n"
    assert "register it" in rackbank("locate", "/nowhere", expect=1).stderr


@pytest.mark.slow
async def test_watchers_are_notified_when_a_member_a_guest_or_a_block_moves(up, tmp_path):
    up("--period", 0.2)
    (file := tmp_path / "f").write_text("data")
    locations = AsyncLocations()
    await locations.add_guest("vm", node="r1n2")
    await locations.add_blocks(file, name="/d/f", node="r1n2")
    moves = await locations.watch("/d")

    async def next_move(kind, change):
        with trio.fail_after(30):
            while (move := await anext(moves)).kind != kind or move.change != change:
                pass
        return move

    command = [*COMMAND, "watch", "--json", "--count=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:  # noqa: ASYNC220
        watcher.stderr.readline()
        await locations.add_guest("vm", node="r2n1")
        moved = Move("guest", "vm", "moved", ("r1n2", "/r1"), ("r2n1", "/r2"))
        assert await next_move("guest", "moved") == moved
        assert json.loads(watcher.communicate(timeout=30)[0])["after"] == ["r2n1", "/r2"]
    await locations.add_blocks(file, name="/d/f", node="r2n1")
    assert await next_move("block", "moved") == Move(
        "block", "/d/f:0:4", "moved", ("r1n2",), ("r1n2", "r2n1")
    )
    rackbank("dev", "stop", "r1n1")
    rackbank("dev", "start", "r1n1", "--location", "/r3")
    move = await next_move("member", "moved")
    assert (move.name, move.before[0], move.after[0]) == ("r1n1", "/r1", "/r3")
    assert await locations.get_metric("r1n1", "r1n2") == 3
