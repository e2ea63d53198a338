"""Tests of the commands that need no running cluster, and of what the command line imports."""

import re
import shlex
import subprocess
import sys

import click
import pytest

from rackbank import clients
from rackbank.agents.folders import DEV_MEMBERS, DEV_PLAN
from rackbank.clients import cli
from tests.real import as_json, in_process, rackbank

POLICY = """\
[classes.web]
share = 60
[classes.batch]
share = 40
max = 30
[classes."batch/etl"]
share = 2
[classes."batch/adhoc"]
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_policies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.toml").write_text(POLICY)
    (tmp_path / "bad.toml").write_text("[classes.web]\nshar = 1\n")


def test_policy_check_prints_what_each_class_would_get():
    assert as_json("policy", "check", "good.toml")["classes"] == [
        {"name": "web", "leaf": True, "fraction": 0.7, "cpus": 70},
        {"name": "batch", "leaf": False, "fraction": 0.3, "cpus": 30},
        {"name": "batch/etl", "leaf": True, "fraction": 0.2, "cpus": 20},
        {"name": "batch/adhoc", "leaf": True, "fraction": 0.1, "cpus": 10},
    ]
    table = rackbank("policy", "check", "good.toml", "--cpus", 10, "--demand", "batch/etl=1").stdout
    assert table.splitlines()[-1].split() == ["batch/adhoc", "30.0%", "3.00"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("policy check bad.toml", 'bad.toml: classes.web.shar: unknown key; did you mean "share"?'),
        ("policy check none.toml", "none.toml: No such file"),
        ("policy check .", "Is a directory"),
        ("policy check good.toml --cpus nan", "--cpus"),
        ("policy check good.toml --demand web", "web=2.5"),
        ("policy check good.toml --demand wbe=1", 'did you mean "web"'),
        ("policy check good.toml --demand batch=1", "only in leaves"),
        ("policy check good.toml --demand web=-1", "0 or more"),
        ("init --cluster new --policy bad.toml", "classes.web.shar"),
        ("init --cluster new --seed a:b", "--seed"),
        ("init --cluster new --period 0", "--period"),
        ("dev up --cluster new --policy bad.toml", "classes.web.shar"),
        ("dev up --cluster new --racks 1000 --nodes 1000", "limit is 200"),
        ("dev up --cluster new --cpus 99999", "more than this machine"),
        ("dev up --cluster .", "wasn't made by `dev up`"),
        ("dev down --cluster .", "not a dev cluster"),
        ("status --cluster new", "not a cluster folder"),
        ("status --jsn", "--json"),
        ("mode statik", 'did you mean "static"'),
        ("agent --location /a/../b", "--location"),
        ("agent --name a/b", "--name"),
        ("exec --class web -- no-such-command", "not a command"),
        ("exec -- true", "--class"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2_and_changes_nothing(arguments, message, tmp_path):
    run = in_process if arguments.startswith(("policy", "init", "mode")) else rackbank
    done = run(*arguments.split(), expect=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.toml", "good.toml"]


def test_a_cluster_with_no_agent_here_is_a_failure(monkeypatch):
    in_process("init", "--cluster", "new")
    monkeypatch.setenv("RACKBANK_CLUSTER", "new")
    assert "no agent" in rackbank("status", expect=1).stderr


def suggested(command, text):
    """The arguments of the command that a message tells the user to run."""
    return shlex.split(re.search(f"rackbank {command} (.*)", text)[1])


def test_the_steps_after_init_sign_with_the_folder_that_has_the_operator_key(tmp_path):
    folder = str(tmp_path / "my cluster")
    steps = in_process("init", "--cluster", folder, "--seed", "head1").stderr
    assert suggested("policy apply", steps) == [f"{folder}/policy.toml", "--cluster", folder]
    assert suggested("mode", steps) == ["banking", "--cluster", folder]


def test_a_plan_suggests_applying_to_the_cluster_that_it_is_for(monkeypatch):
    plan = {"warnings": [], "changed": True, "changes": [], "replay": None, "version": 7}
    monkeypatch.setattr(clients.Cluster, "plan", lambda *_: plan)
    monkeypatch.setattr("rackbank.clients.cli.policy._print_prediction", lambda _: None)
    shown = in_process("policy", "plan", "good.toml", "--cluster", "my cluster").stdout
    expected = ["good.toml", "--check-version", "7", "--cluster", "my cluster"]
    assert suggested("policy apply", shown) == expected


def test_release_says_whether_it_released_one_node_or_a_whole_dev_cluster(tmp_path):
    for name in ("r1n1", "r1n2"):
        (tmp_path / DEV_MEMBERS / name).mkdir(parents=True)
    (tmp_path / DEV_PLAN).touch()
    assert in_process("release", "--cluster=.", "--node=r1n1").stdout.startswith("This node has")
    assert in_process("release", "--cluster=.").stdout.startswith("Each node has")


def test_every_commands_help_has_an_example():
    pending = [cli.rackbank]
    for command in pending:
        if isinstance(command, click.Group):
            pending += command.commands.values()
        else:
            assert "Example:\n" in command.help


LOADED_ON_USE = "charset_normalizer dateparser httpx starlette tomlkit"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("clients.cli", f"trio pydantic rich cryptography structlog {LOADED_ON_USE}"),
        ("agents.daemon.startup", f"rich psutil {LOADED_ON_USE}"),
    ],
)
def test_what_must_start_quickly_or_stay_small_imports_little(module, unwanted):
    code = f"import sys, rackbank.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(unwanted.split()).isdisjoint(loaded)


def test_the_public_api_keeps_its_names():
    assert {*clients.__all__} >= {"BadInput", "Cluster", "Failure", "RackbankError", "check_policy"}
    assert (
        clients.check_policy(file="good.toml", cpus=10, demand={"web": 1})["classes"][1]["cpus"]
        == 9
    )
