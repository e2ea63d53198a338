"""The implementation of `install`, which makes the agent a systemd service on this machine."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

from rackbank.agents import program
from rackbank.agents.adoption.agents_slice import SLICE
from rackbank.agents.adoption.release import AGENT_UNIT, UNIT_FOLDER, NodeRelease, systemctl
from rackbank.agents.cgroups.home import has_systemd
from rackbank.agents.cluster_folder import STANDALONE_SEED, set_seeds
from rackbank.agents.doctor.checks import run_checks
from rackbank.agents.doctor.probes import CheckedMember
from rackbank.agents.folders import CONFIGURATION, write_file
from rackbank.agents.network.local_client import await_tree
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure

ANSWER_TIMEOUT_S = 120.0


def install(member: CheckedMember, seeds: Sequence[str]) -> Json:
    """Installs or upgrades the command and the unit, and starts or restarts the agent.

    `member` has the unit's flags. `seeds`, if there are any, replace those of the cluster folder.
    """
    is_new = not (UNIT_FOLDER / AGENT_UNIT).exists()
    _check_machine(member, is_new)
    os.umask(0o022)  # Every user runs the command, and reads the cluster's id.
    program.install_command()
    member.cluster.chmod(member.cluster.stat().st_mode | 0o055)
    if seeds or not (member.seeds or member.address):
        set_seeds(member.cluster, seeds or [STANDALONE_SEED])
    (member.cluster / CONFIGURATION).chmod(0o644)
    for unit in (SLICE, AGENT_UNIT):
        text = resources.files("rackbank").joinpath("systemd", unit).read_text()
        write_file(UNIT_FOLDER / unit, text)
    if is_new and member.state.is_dir():
        NodeRelease(member.state).undo()  # `uninstall` released the node.
    systemctl("enable", AGENT_UNIT)  # This reloads the units too.
    try:
        systemctl("restart", AGENT_UNIT)
    except Failure:
        raise Failure(f"the agent didn't start; see `journalctl -u {AGENT_UNIT}`") from None
    program.remove_unused_copies()
    return _describe(_await_agent(member))


def _check_machine(member: CheckedMember, is_new: bool) -> None:
    """Raises before anything is changed, if the agent couldn't run here."""
    if os.geteuid():
        raise Failure("only root can install the agent; run this with sudo")
    if not (member.cluster / CONFIGURATION).exists():
        raise BadInput(
            f"{member.cluster} has no {CONFIGURATION}; first run `rackbank init --policy FILE`, or "
            "to join a cluster, copy its folder there"
        )
    if not has_systemd():
        raise Failure("this machine doesn't run systemd; have its own init run `rackbank agent`")
    if is_new and member.greeting:
        raise Failure("an agent that was started by hand runs here; stop it, and run this again")
    for finding in run_checks(member, skipped=("seeds", "agent")).values():
        if finding.result == "failed":
            raise Failure(f"{finding.text}; {finding.remedy}")


def _await_agent(member: CheckedMember) -> CheckedMember:
    """Waits for the agent to answer, which is slow on a crowded machine until it enforces."""
    deadline = time.monotonic() + ANSWER_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(Failure):
            await_tree(member.cluster)
            if (member := replace(member)).running:  # A copy, since a member caches its answers.
                return member
        time.sleep(0.2)
    raise Failure(f"the agent started, but doesn't answer; see `journalctl -u {AGENT_UNIT}`")


def _describe(member: CheckedMember) -> Json:
    running = member.running
    assert running
    return {
        "unit": AGENT_UNIT,
        "command": str(program.COMMAND),
        "standalone": member.is_standalone,
        "members": len(member.status["members"]),
        **{key: running[key] for key in ("name", "address", "mode", "released")},
    }
