"""Runs the checks in order, leaving out those that rest on one that failed."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from rackbank.agents.doctor import CHECKS
from rackbank.agents.doctor.files import cluster_folder, cluster_key, operator_key, state
from rackbank.agents.doctor.findings import Finding, failed_with
from rackbank.agents.doctor.machine import cgroups, delegation, pressure, systemd
from rackbank.agents.doctor.member import agent, health, location, mode, release
from rackbank.agents.doctor.network import ports, seeds
from rackbank.agents.doctor.subject import Subject
from rackbank.topology.text.inputs import RackbankError


class _Check(NamedTuple):
    run: Callable[[Subject], Finding | None]
    """It finds nothing where it doesn't apply."""
    needs: tuple[str, ...] = ()
    for_nodes: bool = False


_CHECKS = {
    "cluster_folder": _Check(cluster_folder),
    "cluster_key": _Check(cluster_key, ("cluster_folder",)),
    "operator_key": _Check(operator_key),
    "state": _Check(state, ("cluster_folder",)),
    "cgroups": _Check(cgroups, for_nodes=True),
    "delegation": _Check(delegation, ("cgroups",), for_nodes=True),
    "pressure": _Check(pressure, ("cgroups", "delegation"), for_nodes=True),
    "systemd": _Check(systemd, ("cgroups",), for_nodes=True),
    "ports": _Check(ports, ("cluster_folder",)),
    "seeds": _Check(seeds, ("cluster_folder", "cluster_key", "ports")),
    "location": _Check(location, ("cluster_folder",)),
    "agent": _Check(agent, ("cluster_folder",)),
    "mode": _Check(mode, ("cluster_folder",), for_nodes=True),
    "release": _Check(release, ("cluster_folder",), for_nodes=True),
    "health": _Check(health, ("cluster_folder",), for_nodes=True),
}


def examine(subject: Subject, skipped: Collection[str] = ()) -> dict[str, Finding]:
    findings: dict[str, Finding] = {}
    for name in CHECKS:
        check = _CHECKS[name]
        is_moot = any(findings[n].result == "failed" for n in check.needs if n in findings)
        if name in skipped or is_moot or (check.for_nodes and subject.manager_only):
            continue
        try:
            finding = check.run(subject)
        except (RackbankError, OSError) as error:
            finding = failed_with(error)
        if finding:
            findings[name] = finding
    return findings
