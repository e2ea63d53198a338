"""Puts the Helm chart's policy and mode in force, from the Job that has the operator key."""

import time
from collections.abc import Callable
from pathlib import Path

from rackbank.agents.kubernetes.chart import read_values, write_cluster_folder
from rackbank.agents.network.local_client import ask
from rackbank.clients.modes import ModeEditor
from rackbank.clients.policies import PolicyChange
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure

_SETTLING_PERIODS = 10
"""Agents that start together may form several trees, which take this long to merge."""


def apply_values(
    chart: Path, folder: Path, timeout_s: float, on_retry: Callable[[str], None]
) -> Json:
    """Publishes the values' policy and mode, until a later check finds both still in force.

    This node's agent may be starting or restarting, so a failure is reported and retried.
    """
    period_s = write_cluster_folder(chart, folder).configuration.period
    deadline, reported = time.monotonic() + timeout_s, ""
    warnings: list[str] = []
    while True:
        try:
            policy, mode = _apply_once(chart, folder)
            warnings += policy["warnings"] + mode["warnings"]
            if not (policy["changed"] or mode["changed"]):
                in_force = {"version": policy["version"], "mode": mode["mode"]}
                return in_force | {"warnings": list(dict.fromkeys(warnings))}
            if time.monotonic() > deadline:
                raise Failure("something else keeps changing the policy or the mode; stop it")
            time.sleep(_SETTLING_PERIODS * period_s)
        except Failure as error:
            if time.monotonic() > deadline:
                raise
            if reported != str(error):
                on_retry(reported := str(error))
            time.sleep(period_s)


def _apply_once(chart: Path, folder: Path) -> tuple[Json, Json]:
    text, modes = read_values(chart)
    if not ask(folder, "Ping")["in_tree"]:
        raise Failure("this node's agent hasn't joined the others; see its log")
    # A policy is never enforced for a moment on nodes that are to stop enforcing.
    editor = ModeEditor(folder)
    mode = editor.replace_modes(modes) if modes.default == "observe" else None
    change = PolicyChange(folder, text, "policy")
    # Version 1 is each member's own copy of the values, so others may have another text.
    policy = change.apply(None, resolve_conflicts=True, even_if_equal=change.version == 1)
    return policy, mode or editor.replace_modes(modes)
