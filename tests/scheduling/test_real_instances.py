"""`exec` and `run` into an instance, on a real agent with real cgroups."""

import os
import pwd
from pathlib import Path

import pytest

from rackbank.agents.cluster_folder import ClusterFolder
from tests.real import cgroups_of, eventually, rackbank

pytestmark = pytest.mark.cgroups
INSTANCES = {"bio": pwd.getpwuid(os.getuid()).pw_name, "bio/DOM\\ana": "DOM%5Cana"}
SOONER = "from rackbank.agents.cgroups import cgroup_enforcer; cgroup_enforcer._EMPTY_S = 8"
"""Run as the agent's Python starts, so that it keeps an empty cgroup for less than a minute."""


@pytest.fixture
def class_cgroups(up, tmp_path):
    """Starts one agent, and returns a function that names its classes' cgroups."""
    (policy := tmp_path / "policy.toml").write_text('[classes.bio]\n[classes."bio/{user}"]\n')
    (tmp_path / "sitecustomize.py").write_text(SOONER)
    up("--racks=1", "--nodes=1", "--policy", policy, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    cluster_id = ClusterFolder.open(Path(os.environ["RACKBANK_CLUSTER"])).configuration.id
    return lambda: {c.name for home in cgroups_of(cluster_id) for c in home.glob("work/class-*")}


@pytest.mark.usefixtures("class_cgroups")
def test_exec_and_run_go_into_the_callers_instance_or_one_that_root_names():
    for command in "exec", "run":
        for name, instance in INSTANCES.items():
            done = rackbank(command, "--class", name, "--", "cat", "/proc/self/cgroup")
            assert f"/class-bio:{instance}" in done.stdout


@pytest.mark.slow
def test_an_idle_instances_cgroup_is_removed(class_cgroups):
    for command, name in zip(("exec", "run"), INSTANCES, strict=True):
        rackbank(command, "--class", name, "--", "true")
        assert f"class-bio:{INSTANCES[name]}" in class_cgroups()
    assert class_cgroups() <= {f"class-bio:{instance}" for instance in INSTANCES.values()}
    eventually(lambda: not class_cgroups(), seconds=90)
