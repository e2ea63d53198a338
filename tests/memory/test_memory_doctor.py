import pytest

from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.doctor import checks
from rackbank.agents.doctor.probes import CheckedMember
from tests.real import in_process


@pytest.mark.parametrize(
    ("key", "results"),
    [('node_memory_max = "1G"', ["ok", "failed", "failed"]), ("", [None] * 3)],
)
def test_the_controller_is_checked_only_if_the_policy_needs_it(tmp_path, monkeypatch, key, results):
    (tmp_path / "policy.toml").write_text(f'[classes."{{user}}"]\n{key}')
    in_process("init", "--cluster", tmp_path / "c", "--policy", tmp_path / "policy.toml")
    member, found = CheckedMember(tmp_path / "c", tmp_path / "state", "n1"), []
    monkeypatch.setattr(checks, "find_folders", lambda path: {})
    for version, controllers in ((2, "cpu memory"), (2, "cpu pids"), (1, "")):
        cgroup = Cgroup(version, str(tmp_path), str(tmp_path), None)
        monkeypatch.setattr(checks, "find_cgroup", lambda path, cgroup=cgroup: cgroup)
        (tmp_path / "cgroup.controllers").write_text(controllers)
        found.append((finding := checks._check_memory(member)) and finding.result)
    assert found == results
