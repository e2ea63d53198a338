"""`install`, in temporary folders, with a stand-in for systemd that starts a real agent."""

import contextlib
import subprocess

import pytest

from rackbank.agents.doctor.probes import CheckedMember
from rackbank.clients import BadInput, Cluster, install
from tests.real import COMMAND, free_port, rackbank

pytestmark = [pytest.mark.slow, pytest.mark.cgroups]


def test_a_machine_on_its_own_gets_the_units_and_listens_only_on_loopback(tmp_path, monkeypatch):
    folder, state, units = (tmp_path / name for name in ("cluster", "state", "units"))
    units.mkdir()
    cleanup, flags = contextlib.ExitStack(), [f"--cluster={folder}", f"--state={state}"]

    def systemctl(verb, _unit):
        if verb == "restart":  # It returns before the agent answers.
            command = [*COMMAND, "agent", *flags, "--name=n1", "--no-adopt", "--signals=always"]
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command)).terminate)

    monkeypatch.setattr(install, "systemctl", systemctl)
    monkeypatch.setattr(install, "has_systemd", lambda: True)
    monkeypatch.setattr(install, "UNIT_FOLDER", units)
    monkeypatch.setattr(install.program, "install_command", lambda: None)
    monkeypatch.setattr(install.program, "PREFIX", tmp_path / "opt")
    with pytest.raises(BadInput, match="rackbank init"):
        install.install(CheckedMember(folder, state, "n1"), ())

    rackbank("init", "--cluster", folder, "--port", port := free_port())
    folder.chmod(0o700)
    with cleanup:
        result = install.install(CheckedMember(folder, state, "n1"), ())
        assert (result["standalone"], result["address"]) == (True, f"127.0.0.1:{port}")
        assert Cluster(folder).set_mode("banking")["warnings"] == []
    assert {each.name for each in units.iterdir()} == {"rackbank.slice", "rackbank-agent.service"}
    assert folder.stat().st_mode & 0o777 == 0o755
