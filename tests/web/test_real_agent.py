"""HTTP on real agents, as the commands start them."""

import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from rackbank.agents.cluster_folder import EXAMPLE_POLICY, create_cluster_folder
from rackbank.clients import Cluster, Locations
from tests.real import as_json, eventually, free_port, rackbank
from tests.web.harness import fetch


@pytest.mark.slow
def test_the_api_answers_as_the_commands_do(up, tmp_path):
    done, loads = up("--racks", 2, "--nodes", 1, "--signals", "--http", "--json")
    port, cluster = urlsplit(json.loads(done.stdout)["url"]).port, Cluster()
    (tmp_path / "secret").write_text("x")
    (cluster.folder / "locations.toml").write_text(
        f'[bandwidth]\nnode = "10G"\n[storage."{tmp_path}"]\nserver = "nfs1"\n'
    )
    Locations().add_blocks(tmp_path / "secret", name="/data/a b", node="r1n1")
    loads.start("web", "r2n1", [sys.executable, "-c", "while True: pass"])

    def api(path):
        return fetch(port, f"/api/v1/{path}").data

    assert api("policy") == cluster.policy()
    assert api("distance?from=r1n1&to=r2n1") == as_json("distance", "r1n1", "r2n1")
    assert api("distance?from=r1n1&to=r2n1&metric=bandwidth")["value"] == 1e10
    nearest = api("nearest?candidates=r[1-2]n1&to=r2n1")["hosts"]
    assert nearest == [{"name": "r2n1", "value": 0}, {"name": "r1n1", "value": 3}]
    assert [node["name"] for node in api("topology")["nodes"]] == ["r1n1", "r2n1"]
    (block,) = eventually(lambda: api("locate?path=/data/a%20b&range=0:1K").get("blocks"))
    assert (block["file"], block["nodes"]) == ("/data/a b", ["r1n1"])
    assert [member["name"] for member in api("status")["members"]] == ["r1n1", "r2n1"]
    assert eventually(lambda: api("shares?of=r2n1").get("of")) == "r2n1"
    eventually(lambda: len(api("breakdown?by=node").get("rows", ())) == 2)
    assert eventually(lambda: api("explain?class=batch").get("limit")) == "demand"
    assert "policy" in {event["kind"] for event in api("events?since=1")["events"]}

    # The command reads the disk as its user; the agent mustn't do so for a stranger.
    assert Locations().get_block_info(tmp_path)
    assert fetch(port, f"/api/v1/locate?path={tmp_path}").status == 404

    def used_s():
        start = 'rackbank_node_usage_seconds_total{class="web"} '
        return float(fetch(port, "/metrics").text.partition(start)[2].partition("\n")[0] or 0)

    assert eventually(used_s) <= loads.used_s()["web"] + 0.1
    eventually(lambda: fetch(port, "/page/series?class=web").data["times"])
    assert eventually(lambda: api("jobs").get("enabled"))
    eventually(lambda: [api(kind).get(kind) for kind in ("leases", "vms")] == [[], []])
    eventually(lambda: fetch(port, "/api/v1/jobs?id=nosuchjob1").status == 404)
    eventually(lambda: fetch(port, "/page/history?class=web").data.get("cpu_hours"))

    def nodes_of_web():
        return [each["name"] for each in fetch(port, "/page/work?class=web").data.get("nodes", ())]

    eventually(lambda: nodes_of_web() == ["r2n1"])
    idle = 'rackbank_cluster_classes{state="idle"}'
    eventually(lambda: idle in fetch(port, "/metrics/cluster").text)
    eventually(lambda: fetch(port, "/health/ready").status == 200)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--http=0.0.0.0:7480"], 2, "needs a token"),
        (["--http=localhost"], 2, "write PORT, HOST:PORT"),
        (["--http-token-file=token"], 2, "goes with --http"),
        (["--http={taken}"], 1, "is in use"),
    ],
)
def test_bad_flags_stop_the_agent_before_it_stores_anything(tmp_path, flags, code, words):
    create_cluster_folder(tmp_path / "cluster", EXAMPLE_POLICY, [], 0.5)
    usual = [f"--cluster={tmp_path}/cluster", f"--state={tmp_path}/state", "--manager-only"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        done = rackbank("agent", *usual, f"--address=127.0.0.1:{free_port()}", *flags, expect=code)
    assert words in done.stderr
    assert not (tmp_path / "state").exists()


def test_an_agent_without_http_loads_none_of_it():
    script = "import sys, rackbank.clients.cli, rackbank.agents.daemon.startup; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"hypercorn", "prometheus_client", "starlette", "rackbank.agents.web"} & set(loaded)
    assert not {"rich", "greenlet", "asyncio"} & set(loaded)
