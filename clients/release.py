"""The implementation of `release` and `uninstall`, which restore the original cgroup settings.

Both work from the agent's state folder, so they need no running agent, key or network.
"""

from pathlib import Path

from rackbank.agents.adoption.release import NodeRelease, remove_units, stop_agent
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.folders import DEV_MEMBERS, DEV_PLAN, SYSTEM_STATE
from rackbank.agents.program import remove_command
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, listed, quoted, suggestion


def find_state_folders(cluster: Path, state: Path | None, node: str | None) -> list[Path]:
    """The state folders to act on: `state`, or else a dev cluster's, or else the system's."""
    if state is None and (cluster / DEV_PLAN).exists():
        members = {path.name: path for path in sorted((cluster / DEV_MEMBERS).iterdir())}
        if node is not None and node not in members:
            raise BadInput(f"this dev cluster has no {quoted(node)}; {suggestion(node, members)}")
        return [members[node]] if node else list(members.values())
    if node is not None:
        raise BadInput("--node is for a dev cluster; name another agent's folder with --state")
    if not (state := state or SYSTEM_STATE).is_dir():
        remedy = "name its own with --state"
        raise BadInput(f"{state}: no agent has run with this state folder; {remedy}")
    return [state]


def release(states: list[Path]) -> Json:
    """Restores the original weights and quotas, and stops the agent from changing them again."""
    outcomes = [NodeRelease(state).release() for state in states]
    if faults := [fault for each in outcomes for fault in each.faults]:
        remedy = "fix this, and run it again"
        raise Failure(f"some settings weren't restored; {remedy}: {listed(faults)}")
    return {"released": True, "restored": [path for each in outcomes for path in each.restored]}


def undo_release(states: list[Path]) -> Json:
    undone = [NodeRelease(state).undo() for state in states]
    return {"released": False, "changed": any(undone)}


def set_plain_weights(states: list[Path], cluster: Path) -> Json:
    written = [NodeRelease(state).leave_plain(cluster) for state in states]
    return {"plain": any(written)}


def uninstall(cluster: Path, state: Path | None) -> Json:
    """Releases the node, stops the agent, and removes the units and all that `install` added."""
    if state is None and (cluster / DEV_PLAN).exists():
        raise BadInput(f"{cluster} is a dev cluster; end it with `rackbank dev down`")
    has_run = state is not None or SYSTEM_STATE.is_dir()
    states = find_state_folders(cluster, state, None) if has_run else []
    restored = release(states)["restored"]
    # An agent with a state folder of its own isn't the one that the units start.
    units = remove_units() if state in (None, SYSTEM_STATE) else []
    for each in states:
        stop_agent(each)
        dismiss_cleanup(each)
    restored += release(states)["restored"]  # An agent finishes its writes before it stops.
    program = remove_command() if state in (None, SYSTEM_STATE) else []
    kept = [str(path) for path in (cluster, *states) if path.exists()]
    return {"restored": sorted(set(restored)), "removed": units + program, "kept": kept}
