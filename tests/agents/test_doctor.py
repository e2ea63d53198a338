"""The doctor's checks, on folders, sockets and agents that the tests set up."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from rackbank.agents import folders
from rackbank.agents.cgroups import home
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cluster_folder import STANDALONE_SEED, set_seeds
from rackbank.agents.doctor import checks, probes, scheduler
from rackbank.agents.doctor.checks import run_checks
from rackbank.agents.doctor.probes import CheckedMember
from rackbank.clients import BadInput, Cluster
from rackbank.clients.cli.doctor import doctor
from tests.real import COMMAND, eventually, free_port, in_process, rackbank

OF_THE_MACHINE = ("cgroups", "delegation", "scheduler", "pressure", "systemd")


@pytest.fixture
def seed():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def operator(tmp_path, seed):
    in_process(
        "init", "--cluster", folder := tmp_path / "operator", "--seed", seed, "--period", 0.2
    )
    return folder


@pytest.fixture
def node(operator, tmp_path):
    return Path(shutil.copytree(operator, tmp_path / "node", ignore=lambda *_: ["operator"]))


@pytest.fixture
def check(node, tmp_path, monkeypatch):
    """One finding about a member that hasn't started."""
    monkeypatch.setattr(probes, "PROBE_TIMEOUT_S", 1.0)

    def check(wanted, **flags):
        usual = {"cluster": node, "state": tmp_path / "state", "name": "n1", "is_named": True}
        member = CheckedMember(**usual | {"address": f"127.0.0.1:{free_port()}"} | flags)
        skipped = {*OF_THE_MACHINE, "seeds"} - {wanted}
        return run_checks(member, skipped)[wanted]

    return check


@contextlib.contextmanager
def running(cluster, name, address, *flags):
    own = [f"--name={name}", f"--address={address}", f"--state={cluster.parent / name}"]
    agent = subprocess.Popen([*COMMAND, "agent", f"--cluster={cluster}", *own, *flags])
    try:
        eventually(lambda: name in {m["name"] for m in Cluster(cluster).status()["members"]})
        eventually(lambda: Cluster(cluster).status()["managers"])
        yield
    finally:
        agent.terminate()
        agent.wait(30)


def told(finding):
    return f"{finding.result}: {finding.text}; {finding.remedy}"


@pytest.mark.slow
def test_a_sound_machine_passes_and_is_left_as_it_was(operator, node, seed, tmp_path):
    flags = [f"--cluster={node}", f"--state={tmp_path}/state", "--manager-only", "--location=/r1"]
    flags += ["--name=n1", f"--address=127.0.0.1:{free_port()}"]
    with running(operator, "seed", seed, "--manager-only"):
        before = sorted(node.rglob("*"))
        report = json.loads(rackbank("doctor", *flags, "--json").stdout)
    assert report["ok"]
    assert {c["name"]: c["result"] for c in report["checks"] if c["remedy"]} == {"agent": "warning"}
    assert {"seeds", "ports", "cluster_key"} < {c["name"] for c in report["checks"]}
    assert sorted(node.rglob("*")) == before
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_a_failure_names_its_remedy_and_exits_with_1_unless_skipped(node, tmp_path):
    flags = [f"--cluster={node}", f"--state={tmp_path}/state", "--manager-only"]
    flags.append(f"--address=127.0.0.1:{free_port()}")
    done = rackbank("doctor", *flags, expect=1)
    assert re.search(r"seeds +failed .* refuses .*\n +remedy: start the agent there", done.stdout)
    assert "seeds" in done.stderr
    assert "seeds" not in rackbank("doctor", *flags, "--skip=seeds").stdout


def test_without_a_cluster_folder_the_machine_is_checked_all_the_same(tmp_path):
    findings = run_checks(CheckedMember(tmp_path / "none", tmp_path / "state", "n1"))
    assert "rackbank init" in findings["cluster_folder"].remedy
    assert "cgroups" in findings
    assert not {"cluster_key", "seeds", "agent"} & findings.keys()


@pytest.mark.parametrize(
    ("name", "mode", "wanted", "remedy"),
    [
        ("cluster.key", 0o644, "cluster_key", "chmod 600"),
        ("cluster.toml", 0o666, "cluster_folder", "chmod o-w"),
        (".", 0o777, "cluster_folder", "chmod o-w"),
    ],
)
def test_files_that_are_open_to_everyone_fail(check, node, name, mode, wanted, remedy):
    assert check(wanted).result == "ok"
    (node / name).chmod(mode)
    assert re.match(f"failed: .*{remedy}", told(check(wanted)))


def test_an_operator_key_on_a_node_is_pointed_out(check, operator):
    assert check("operator_key").result == "ok"
    assert re.match("warning: .*operator.key", told(check("operator_key", cluster=operator)))
    (operator / "operator/operator.key").chmod(0o644)
    assert check("operator_key", cluster=operator).result == "failed"


def test_a_state_folder_that_the_agent_would_refuse_fails(check, tmp_path):
    (state := tmp_path / "state").write_text("")
    assert check("state").result == "failed"
    state.unlink()
    state.mkdir()
    (record := state / "member.json").write_text('{"format": 1, "cluster_id": "0123456789abcdef"}')
    assert re.match("failed: .*0123456789abcdef", told(check("state")))
    record.write_text("{")
    assert check("state").result == "warning"
    assert record.exists()


@pytest.mark.parametrize("kind", [socket.SOCK_DGRAM, socket.SOCK_STREAM])
def test_a_port_in_use_fails(check, seed, kind):
    with socket.socket(type=kind) as other:
        other.bind(("127.0.0.1", int(seed.partition(":")[2])))
        assert re.match("failed: .* is in use; stop", told(check("ports", address=seed)))
    assert check("ports", address=seed).result == "ok"


@pytest.mark.slow
def test_a_seed_that_is_down_fails_unless_another_answers_or_this_is_one(check, operator, seed):
    other = f"127.0.0.1:{free_port()}"
    assert check("seeds").result == "failed"
    assert check("seeds", address=seed).result == "ok"
    assert check("seeds", address=seed, join=(other,)).result == "warning"
    with running(operator, "other", other, "--manager-only"):
        assert told(check("seeds", join=(other,))).startswith(f"warning: {seed} refuses")


@pytest.mark.slow
def test_a_seed_of_another_cluster_is_told_from_one_that_is_down(check, seed, tmp_path):
    in_process("init", "--cluster", other := tmp_path / "other", "--period", 0.2)
    with running(other, "seed", seed, "--manager-only"):
        assert re.match("failed: .*this cluster key; copy", told(check("seeds")))


@pytest.mark.slow
def test_a_seed_whose_datagrams_are_dropped_is_told_from_a_silent_one(check, seed):
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(connection.recv(100))

    with socket.create_server(("127.0.0.1", int(seed.partition(":")[2]))) as listener:
        threading.Thread(target=greet, daemon=True).start()
        assert re.match("failed: .*not on UDP; let UDP", told(check("seeds")))
        assert re.match("failed: .*is silent", told(check("seeds")))


@pytest.mark.slow
def test_a_retired_key_warns_while_the_state_has_its_successor(check, operator, seed, tmp_path):
    with running(operator, "seed", seed, "--manager-only"):
        rackbank("keys", "rotate", "--cluster", operator)
        assert check("seeds").result == "failed"
        assert check("seeds", state=tmp_path / "seed").result == "ok"
        assert "retired" in told(check("cluster_key", state=tmp_path / "seed"))


def test_the_location_is_looked_up_as_the_agent_would(check, tmp_path):
    (racks := tmp_path / "racks.csv").write_text("n1,/r1\nn2,/r2\n")
    assert told(check("location")).startswith("warning: /default-rack")
    assert check("location", topology=racks).text == "/r1"
    assert check("location", topology=racks, name="n3").result == "failed"
    assert check("location", topology=racks, name="n3", location="/r3").result == "warning"
    assert check("location", topology=tmp_path / "none").result == "failed"


@pytest.mark.slow
def test_a_running_node_says_what_keeps_it_from_enforcing(check, operator, seed, tmp_path):
    state = tmp_path / "n1"
    with running(operator, "n1", seed, "--signals=always", "--location=/r1"):
        assert check("agent").result == "ok"
        assert check("ports").text.endswith(seed)
        assert re.match("warning: .*; restart", told(check("location", location="/r2")))
        assert re.match("warning: .*mode banking", told(check("mode")))
        rackbank("mode", "banking", "--cluster", operator)
        eventually(lambda: check("mode").result == "ok")
        rackbank("drain", "n1", "--cluster", operator)
        eventually(lambda: "undrain n1" in told(check("mode")))
    assert check("release", state=state).result == "ok"
    rackbank("release", "--state", state)
    assert re.match("warning: .*release --undo", told(check("release", state=state)))


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (folder := tmp_path / "cgroup").mkdir()
    (folder / "cgroup.controllers").write_text("cpu memory")
    (folder / "cgroup.type").write_text("domain")
    (folder / "cgroup.procs").write_text("")
    for module in (home, checks):
        monkeypatch.setattr(module, "find_cgroup", lambda **_: Cgroup(2, *[str(folder)] * 3))
    return folder


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [("cgroup.controllers", "memory", "cpu controller"), ("cgroup.procs", "1", "other processes")],
)
def test_a_cgroup_in_which_weights_would_do_nothing_fails(check, cgroup, name, text, fault):
    assert check("delegation", cgroup="/pool").result == "ok"
    (cgroup / name).write_text(text)
    assert re.match(f"failed: .*{fault}.*Delegate=cpu", told(check("delegation", cgroup="/pool")))


@pytest.fixture
def sched_ext(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "SCHED_EXT", str(folder := tmp_path / "sched_ext"))
    (folder / "root").mkdir(parents=True)
    (folder / "root/ops").write_text("rustland\n")
    (folder / "state").write_text("enabled\n")
    return folder


@pytest.mark.cgroups
def test_a_scheduler_is_judged_by_whether_weights_decide_a_race(check, sched_ext, monkeypatch):
    monkeypatch.setattr(scheduler, "RACE_TIMEOUT_S", 20)
    assert told(check("scheduler")).startswith("ok: the sched_ext scheduler rustland follows")
    monkeypatch.setattr(Cgroup, "set_weight", lambda *_: None)
    assert told(check("scheduler")).startswith("failed: the sched_ext scheduler rustland ignores")
    monkeypatch.setattr(Cgroup, "has_weight", lambda _: False)
    assert re.match("failed: .*CONFIG_FAIR_GROUP_SCHED", told(check("scheduler")))
    own = f"rackbank-doctor-{os.getpid()}"
    assert not [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if own in folder]


def test_a_scheduler_that_cant_be_tried_is_doubted_only_if_it_is_sched_ext(sched_ext, monkeypatch):
    monkeypatch.setattr(checks, "find_cgroup", lambda path: Cgroup(1, "/no/cpu", "/no/acct", None))
    member = CheckedMember(Path(), Path(), "n1")
    assert re.match("warning: .* rustland may ignore", told(checks._check_scheduler(member)))
    (sched_ext / "state").write_text("disabled\n")
    assert checks._check_scheduler(member) is None


def test_a_kernel_is_sound_with_and_without_pressure_accounting(check, cgroup):
    assert re.match("ok: cpu.pressure is missing", told(check("pressure")))
    (cgroup / "cpu.pressure").write_text("some avg10=0.00 total=5\n")
    assert re.match("ok: the kernel counts", told(check("pressure")))


@pytest.fixture
def settings(tmp_path, node, monkeypatch):
    monkeypatch.setattr(probes, "UNIT_DEFAULTS", tmp_path)
    monkeypatch.setattr(folders, "SYSTEM_CLUSTER", node)
    return tmp_path / "rackbank-agent"


def test_the_units_flags_count_unless_others_are_given(settings, tmp_path):
    def location(*flags):
        skipped = [f"--skip={name}" for name in (*OF_THE_MACHINE, "seeds")]
        done = CliRunner().invoke(doctor, ["--json", *skipped, *flags], catch_exceptions=False)
        return next(c["text"] for c in json.loads(done.stdout)["checks"] if c["name"] == "location")

    own = f"--state {tmp_path}/state --port {free_port()}"
    settings.write_text(f"#RACKBANK_FLAGS=no\nRACKBANK_FLAGS=\"--location '/row 1' \\\n {own}\"\n")
    assert location() == "/row 1"
    assert location("--location=/r2") == "/r2"
    for text in ("RACKBANK_FLAGS=--locaton", 'RACKBANK_FLAGS="--location /r1'):
        settings.write_text(text)
        with pytest.raises(BadInput, match="RACKBANK_FLAGS"):
            location()


def test_the_managers_flags_are_those_of_its_unit(settings):
    unit = (Path(__file__).parents[2] / "deploy/systemd/rackbank-manager.service").read_text()
    command = re.search(r"^ExecStart=\S+ agent (.*)", unit.replace("\\\n", ""), re.M)[1]
    words = command.replace("%H", os.uname().nodename).replace("$RACKBANK_FLAGS", "--join=a")
    assert probes.unit_flags(manager_only=False) == []
    settings.with_name("rackbank-manager").write_text("RACKBANK_FLAGS=--join=a")
    assert probes.unit_flags(manager_only=False) == words.split()
    settings.touch()
    assert probes.unit_flags(manager_only=False) == []
    assert probes.unit_flags(manager_only=True) == words.split()


def test_a_machine_on_its_own_gets_no_warning_about_a_cluster(tmp_path):
    in_process("init", "--cluster", folder := tmp_path / "alone", "--port", port := free_port())
    set_seeds(folder, [STANDALONE_SEED])

    def warned():
        findings = run_checks(CheckedMember(folder, tmp_path / "state", "n1"), OF_THE_MACHINE)
        return {name for name, each in findings.items() if each.result != "ok"}

    assert warned() == {"agent"}
    with running(folder, "n1", f"127.0.0.1:{port}", "--manager-only"):
        assert rackbank("mode", "banking", "--cluster", folder).stderr == ""
        set_seeds(folder, [STANDALONE_SEED, f"127.0.0.1:{free_port()}"])
        assert "only one member" in rackbank("mode", "static", "--cluster", folder).stderr
    assert {"operator_key", "seeds", "location"} < warned()
