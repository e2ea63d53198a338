"""Predicting, replaying and exporting, through the command line and real agents."""

import importlib.util
import json
import os
import pty
import subprocess
import time

import pytest

from rackbank.agents.history import records
from rackbank.agents.history.minutes import MinuteStore
from rackbank.agents.state_folder import HISTORY
from rackbank.clients import Cluster, Failure, what_if
from rackbank.clients.cli.policy import print_replay
from rackbank.policy.file import parse_policy
from rackbank.sims.replay.recording import OTHER_CLASSES
from tests.real import COMMAND, as_json, eventually, rackbank

NEW = "[classes.web]\nshare = 1\nnode_min = 0\n[classes.batch]\nshare = 3\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "new.toml").write_text(NEW)
    return tmp_path / "new.toml"


def record(node, minutes, usage):
    """Stores minutes of history for a node of 8 CPUs, on which each class wanted all 8."""
    classes = {name: [60.0 * cpus, 60.0 * 8] for name, cpus in usage.items()}
    minute = records.UsageRecord("/r1", 60.0, 60.0 * 8, 60.0 * 8, classes)
    MinuteStore(Cluster().folder / "members" / node / HISTORY).add(dict.fromkeys(minutes, minute))


def on_a_terminal(*arguments):
    """Runs a command with a terminal as its stderr, and returns what it printed there."""
    ours, theirs = pty.openpty()
    command, shown = [*COMMAND, *map(str, arguments)], b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # Linux reports a closed terminal as an error.
            pass
    os.close(ours)
    return shown.decode()


@pytest.mark.slow
def test_a_history_from_observe_mode_replays_and_exports(up, file, tmp_path):
    up("--racks", 1, "--nodes", 2, "--period", 0.2)
    cluster = Cluster()
    cluster.set_mode("observe")
    start = int(time.time()) // 60 * 60 - 86_400
    minutes = range(start, start + 600 * 60, 60)
    record("r1n1", minutes, {"web": 8})
    record("r1n2", minutes, {"web": 4, "batch": 4})
    eventually(lambda: cluster.shares()["capacity"])

    plan = as_json("policy", "plan", file, "--replay", "7d")
    web = plan["replay"]["classes"][0]
    # The agents may have recorded an idle minute of their own meanwhile.
    shares = [web[key] for key in ("recorded", "before", "after")]
    assert shares == pytest.approx([0.75, 2 / 3, 0.5], abs=0.005)
    assert (web["worst"]["node"], web["worst"]["longest_since"]) == ("r1n2", start)
    assert any("of the 7d asked for" in warning for warning in plan["warnings"])
    assert plan["prediction"]["observing"] == plan["prediction"]["nodes"]
    assert "replaying" in on_a_terminal("policy", "plan", file, "--replay", "2d")
    # The times in a result are accepted as arguments.
    exported = cluster.export_history(web["worst"]["longest_since"], start + 600)
    assert (exported["since"], exported["until"]) == (start, start + 600)

    done = rackbank("history", "export", "--since", "25h", "--until", "1430m", "--nodes", "r1n2")
    (tmp_path / "day.toml").write_text(done.stdout)
    usage = json.loads(rackbank("sim", tmp_path / "day.toml", "--json").stdout)["samples"][-1][
        "usage"
    ]
    assert usage["web"] / usage["batch"] == pytest.approx(2, rel=0.01)
    with pytest.raises(Failure, match="no node has a record"):
        cluster.export_history("6d", "5d")


@pytest.mark.parametrize(
    "arguments",
    [
        ("policy", "plan", "new.toml", "--replay", "soon"),
        ("history", "export", "--since", "1h", "--until", "2h"),
        ("history", "export", "--nodes", ""),
    ],
)
def test_bad_input_is_refused_before_any_agent_is_asked(arguments, tmp_path):
    (tmp_path / "cluster.toml").touch()
    done = rackbank(*arguments, "--cluster", tmp_path, expect=2)
    assert arguments[-2] in done.stderr or arguments[-1] in done.stderr


def test_without_numpy_a_replay_names_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Failure, match=r"needs numpy.*pip install"):
        what_if.ReplayOptions.of("7d")


def test_a_replay_knows_the_name_for_small_classes():
    assert OTHER_CLASSES == records.OTHER


def compare(folder, before, after):
    return what_if.PolicyComparison(
        folder, parse_policy(before, "before"), parse_policy(after, "after")
    )


@pytest.mark.parametrize(("mode", "batch"), [("banking", 8), ("observe", 8), ("static", 6)])
def test_a_prediction_goes_node_by_node_and_by_mode(monkeypatch, tmp_path, mode, batch):
    rows = [
        {"name": "n1", "capacity": 8, "demand": {"web": 8}, "usage": {"web": 8}},
        {"name": "n2", "capacity": 8, "demand": {"web": 8, "batch": 8}, "usage": {"batch": 8}},
    ]
    monkeypatch.setattr(what_if, "READINGS", 1)
    monkeypatch.setattr(what_if, "ask", lambda *_, **__: {"rows": rows, "unreached": ["/r9"]})
    comparison = compare(tmp_path, "[classes.web]\n[classes.batch]", NEW)
    _, figures = comparison.predict({"mode": "banking", "nodes_by_mode": {mode: "n[1-2]"}})
    assert figures["batch"] == pytest.approx(
        {"demand": 8, "usage": 8, "predicted": batch}, abs=0.05
    )
    assert "/r9" in comparison.warnings[0]


def test_a_changed_match_gives_a_warning(tmp_path):
    old = '[classes.web]\nmatch = { units = ["nginx.service"] }'
    (moved,) = compare(tmp_path, old, old.replace("web", "www")).warnings
    assert '"web" to "www"' in moved
    (changed,) = compare(tmp_path, old, old.replace("nginx", "*")).warnings
    assert "work may change class" in changed


def test_a_plan_is_still_made_without_demand_or_history(up, file, monkeypatch):
    def refuse(*_, **__):
        raise Failure("it didn't answer")

    up("--racks", 1, "--nodes", 1)
    monkeypatch.setattr(what_if, "ask", refuse)
    plan = Cluster().plan(file, replay=3600)
    assert (plan["prediction"], plan["replay"], plan["classes"][0]["predicted"]) == (None,) * 3
    assert plan["classes"][0]["after"]["fraction"] == 0.25
    assert [warning.partition(":")[0] for warning in plan["warnings"][-2:]] == [
        "usage can't be predicted",
        "nothing can be replayed",
    ]


def test_a_replay_across_a_change_of_the_clocks_names_both_zones(monkeypatch, capsys):
    span = {"since": 1_774_695_600, "until": 1_774_782_000}
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        print_replay(span | {"nodes": 1, "capacity": 8.0, "classes": []})
    time.tzset()
    expected = "from 2026-03-28 12:00 to 2026-03-29 13:00 (CET, UTC+01:00 to CEST, UTC+02:00)"
    assert expected in capsys.readouterr().out
