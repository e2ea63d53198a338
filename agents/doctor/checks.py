"""What a check finds.

Checks of the cluster folder, the keys in it, and the state folder.

Checks of what a node needs from the kernel and from systemd.

Checks that the member can listen, and can reach its cluster.

Checks of the member's place in the cluster, and of whether it does its work.

Runs the checks in order, leaving out those that rest on one that failed.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import trio

from rackbank import __version__
from rackbank.agents import json_files
from rackbank.agents.adoption.settings import ReleaseMarker
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.cgroups.home import check_home_parent, has_systemd
from rackbank.agents.cluster_folder import CLUSTER_KEY, OPERATOR_KEY
from rackbank.agents.daemon.location import find_own_host
from rackbank.agents.doctor import CHECKS
from rackbank.agents.doctor.probes import CheckedMember, ProbeResult, probe
from rackbank.agents.folders import CONFIGURATION, DEV_PLAN, SYSTEM_CLUSTER
from rackbank.agents.network.addresses import family_of, is_loopback, resolve_seeds
from rackbank.agents.network.endpoint import listen_error_text
from rackbank.agents.state_folder import peek_at_keyring, peek_at_record
from rackbank.common.errors import Failure, RackbankError, listed
from rackbank.topology.address import split_address
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers import read_topology

_SCHEDSTAT = Path("/proc/self/schedstat")

_REMEDIES = {
    ProbeResult.NO_DATAGRAMS: "let UDP through the firewalls, on the same port as TCP",
    ProbeResult.NO_STREAMS: "let TCP through the firewalls, on the same port as UDP",
    ProbeResult.OTHER_KEY: "copy the operator's cluster folder here again",
    ProbeResult.REFUSES: "start the agent there, or correct the seed's port",
    ProbeResult.SILENT: "see that it is up, and that firewalls pass its port for both UDP and TCP",
    ProbeResult.UNRESOLVED: f"correct the name in {CONFIGURATION}, or give an address",
}


@dataclass(frozen=True)
class Finding:
    result: Literal["ok", "warning", "failed"]
    text: str
    remedy: str | None = None


def ok(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str) -> Finding:
    """The agent can run, but may not do what the operator expects."""
    return Finding("warning", text, remedy)


def failed(text: str, remedy: str) -> Finding:
    return Finding("failed", text, remedy)


def failed_with(error: Exception) -> Finding:
    """rackbank's own errors end in their remedy."""
    text, _, remedy = str(error).partition("; ")
    return failed(text, remedy or "mend that, or run this as the agent's user")


def _check_cluster_folder(subject: CheckedMember) -> Finding:
    subject.folder.load_documents()
    # The configuration names the operator's public key, so whoever can write it can sign policy.
    for path in (subject.cluster, subject.cluster / CONFIGURATION):
        if path.stat().st_mode & stat.S_IWOTH:
            return failed(f"every user here may change {path}", "run chmod o-w on it")
    return ok(f"{subject.cluster} is of cluster {subject.folder.configuration.id}")


def _check_cluster_key(subject: CheckedMember) -> Finding:
    path = subject.cluster / CLUSTER_KEY
    if path.exists() and not os.access(path, os.R_OK):
        return failed(f"{path} can't be read", "run this as root, or as the agent's user")
    key = subject.folder.cluster_key()
    if key.id in peek_at_keyring(subject.state, key.cluster_id).retired:
        return warning(
            f"{path} has been retired, and only the state folder has its successor",
            f"copy the operator's {CLUSTER_KEY} here",
        )
    return ok(f"key {key.id}, with mode {stat.S_IMODE(path.stat().st_mode):o}")


def _check_operator_key(subject: CheckedMember) -> Finding | None:
    if (subject.cluster / DEV_PLAN).exists():
        return None
    folder = (subject.cluster / OPERATOR_KEY).parent
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in sorted(folder.iterdir()):
            if ".key" in path.name and path.stat().st_mode & stat.S_IRWXO:
                return failed(f"every user here has access to {path}", "run chmod 600 on it")
        if keys := sorted(path.name for path in folder.iterdir() if ".key" in path.name):
            return warning(
                f"{folder} holds {listed(keys)}, so root on this machine can change the policy",
                f"keep that folder only where you operate from, and out of {SYSTEM_CLUSTER}",
            )
    return ok("not in the cluster folder")


def _check_state(subject: CheckedMember) -> Finding | None:
    if (subject.cluster / DEV_PLAN).exists():
        return None
    path = subject.state
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return failed(
            f"{nearest} is not a folder that can be written",
            "run this as root, or choose another with --state",
        )
    try:
        record = peek_at_record(path)
    except json_files.CorruptFile:
        return warning(f"{path} holds a damaged file", "start the agent, which sets it aside")
    if record and record.cluster_id != subject.folder.configuration.id:
        return failed(
            f"{path} belongs to cluster {record.cluster_id}",
            "run `rackbank release`, then remove that folder; or choose another with --state",
        )
    if not os.statvfs(nearest).f_bavail:
        return warning(f"the disk of {path} is full", "free some, or changes won't be stored")
    return ok(f"{path} can be written")


def _check_cgroups(subject: CheckedMember) -> Finding:
    for flag, path in (("--cgroup", subject.cgroup), ("--adopt-under", subject.adopt_under)):
        if path and not find_cgroup(path=path).exists():
            return failed(f"there is no cgroup {path}", f"make it, or name another with {flag}")
    return ok(f"version {find_cgroup().version}")


def _check_delegation(subject: CheckedMember) -> Finding | None:
    if subject.greeting:  # It would have refused to start, and may have other rights than we do.
        return None
    return ok(
        f"the agent may make cgroups with weights beneath {check_home_parent(subject.cgroup)}"
    )


def _check_pressure(subject: CheckedMember) -> Finding:
    cgroup = find_cgroup(path=subject.cgroup)
    if cgroup.waiting_s() is not None:
        return ok("the kernel counts each cgroup's waiting time")
    if not (cgroup.unified or os.access(cgroup.cpu, os.W_OK)):
        return warning(
            "this user can't write cgroups, so can't count their waiting time", "run it as root"
        )
    remedy = "boot with psi=1" + ("" if cgroup.unified else " systemd.unified_cgroup_hierarchy=1")
    if not _SCHEDSTAT.exists():
        return failed("the kernel counts no waiting time, so no class will seem needy", remedy)
    return warning("cpu.pressure is missing, so waiting time is sampled, which is coarser", remedy)


def _check_systemd(subject: CheckedMember) -> Finding | None:
    """Only on version 2 are weights set through it."""
    if not (subject.adopts and has_systemd() and find_cgroup().version == 2):
        return None
    with contextlib.closing(Systemd()) as bus:
        bus.check()
    return ok("it answers on the system bus")


def _check_ports(subject: CheckedMember) -> Finding | None:
    if subject.running:
        return ok(f"the agent listens on {subject.own_address}")
    if subject.greeting:
        return None
    address = subject.own_address
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as datagrams:
            datagrams.bind(split_address(address))
        socket.create_server(split_address(address), family=family_of(address)).close()
    except OSError as error:
        raise Failure(listen_error_text(address, error)) from None
    if is_loopback(address) and subject.address is None:
        return warning(
            f"{address} is free, but no other machine can reach it", "give another with --address"
        )
    return ok(f"{address} is free, for UDP and TCP")


def _check_seeds(subject: CheckedMember) -> Finding:
    if not subject.seeds:
        return warning(
            "there are none, so this member finds no other by itself",
            f"list some in {CONFIGURATION}, or give --join",
        )
    own = subject.own_address
    resolved = resolve_seeds(subject.seeds, subject.folder.configuration.port, own)
    others = {seed: addresses for seed, addresses in resolved.items() if own not in addresses}
    if not others:
        return ok("this member is the only one")
    outcomes = trio.run(_probe_all, subject, others)
    troubles = {
        seed: outcomes[seed] for seed in others if outcomes[seed] is not ProbeResult.ANSWERS
    }
    if not troubles:
        return ok(f"reached {', '.join(others)}, on UDP and TCP")
    text = ", ".join(f"{seed} {outcome.value}" for seed, outcome in troubles.items())
    remedy = "; ".join(dict.fromkeys(_REMEDIES[outcome] for outcome in troubles.values()))
    is_seed = len(others) < len(resolved)
    has_company = any(
        each["state"] == "alive" and split_address(each["address"])[0] != split_address(own)[0]
        for each in subject.status["members"]
    )
    can_join = is_seed or has_company or len(troubles) < len(others)
    return (warning if can_join else failed)(text, remedy)


async def _probe_all(
    subject: CheckedMember, resolved: dict[str, list[str]]
) -> dict[str, ProbeResult]:
    """For each seed, the best that any of its addresses does."""
    folder_key = subject.folder.cluster_key()
    keys = peek_at_keyring(subject.state, folder_key.cluster_id).with_folder_key(folder_key)
    outcomes = dict.fromkeys(resolved, ProbeResult.UNRESOLVED)

    async def note(seed: str, address: str) -> None:
        outcome = await probe(address, subject.own_address, keys)
        outcomes[seed] = min(outcomes[seed], outcome, key=list(ProbeResult).index)

    async with trio.open_nursery() as nursery:
        for seed, addresses in resolved.items():
            for address in addresses:
                nursery.start_soon(note, seed, address)
    return outcomes


def _check_location(subject: CheckedMember) -> Finding:
    wanted = subject.location
    if subject.topology:
        topology = read_topology(subject.topology, subject.labels)
        host, tried = find_own_host(topology, subject.name, subject.own_address)
        if host is None:
            return (warning if wanted else failed)(
                f"{subject.topology} doesn't list this machine, as {' or '.join(tried)}",
                "add it there" + ("" if wanted else ", or give --location"),
            )
        wanted = host.location
    actual = subject.running["location"] if subject.running else wanted or DEFAULT_LOCATION
    if wanted and actual != wanted:
        return warning(f"the agent runs at {actual}, and not at {wanted}", "restart it")
    if actual == DEFAULT_LOCATION:
        return warning(
            f"{actual}, which it shares with every machine that has none",
            "give --location or --topology, so that managers follow the racks",
        )
    return ok(actual)


def _check_agent(subject: CheckedMember) -> Finding:
    unit = "rackbank-manager" if subject.manager_only else "rackbank-agent"
    if subject.greeting is None:
        return warning(
            "none answers on this machine",
            f"run `systemctl start {unit}`; if it stops again, see `journalctl -u {unit}`",
        )
    name, running = subject.greeting["name"], subject.running
    if not subject.greeting["in_tree"] or running is None:
        return failed(
            f"{name} runs, but is not in the tree",
            f"give it a few seconds, then see `journalctl -u {unit}`",
        )
    if running["disk_failing"]:
        return failed(f"{name} can't store what the operator signs", "free or mend its disk")
    if running["release"] != __version__:
        return warning(
            f"{name} runs release {running['release']}, but {__version__} is installed",
            f"run `systemctl restart {unit}`",
        )
    alive = sum(each["state"] == "alive" for each in subject.status["members"])
    return ok(f"{name} is in a tree of {alive:,} alive")


def _check_mode(subject: CheckedMember) -> Finding | None:
    if not (running := subject.running):
        return None
    name = running["name"]
    in_force = running["mode"]
    if running.get("drained"):
        return warning(
            f"{in_force}, but drained, so it refuses new work", f"run `rackbank undrain {name}`"
        )
    if in_force == "observe":
        return warning(
            "observe, so nothing is enforced here",
            "when you are ready, run `rackbank mode banking` where the operator key is",
        )
    return ok(in_force)


def _check_release(subject: CheckedMember) -> Finding:
    if ReleaseMarker(subject.state).is_set() or (subject.running or {}).get("released"):
        return warning(
            "this node is released, so its weights are left alone in every mode",
            "when you are ready, run `rackbank release --undo` here",
        )
    return ok("this node isn't released")


def _check_health(subject: CheckedMember) -> Finding | None:
    """Only an agent with jobs on checks it."""
    if not subject.greeting or (fault := subject.greeting.get("fault")) is None:
        return None
    if fault:
        return warning(
            f"this node takes no new leases, as {fault}",
            "mend that; the agent looks again every few seconds",
        )
    return ok("this node is fit for jobs")


class _Check(NamedTuple):
    run: Callable[[CheckedMember], Finding | None]
    """It finds nothing where it doesn't apply."""
    needs: tuple[str, ...] = ()
    for_nodes: bool = False


_CHECKS = {
    "cluster_folder": _Check(_check_cluster_folder),
    "cluster_key": _Check(_check_cluster_key, ("cluster_folder",)),
    "operator_key": _Check(_check_operator_key),
    "state": _Check(_check_state, ("cluster_folder",)),
    "cgroups": _Check(_check_cgroups, for_nodes=True),
    "delegation": _Check(_check_delegation, ("cgroups",), for_nodes=True),
    "pressure": _Check(_check_pressure, ("cgroups", "delegation"), for_nodes=True),
    "systemd": _Check(_check_systemd, ("cgroups",), for_nodes=True),
    "ports": _Check(_check_ports, ("cluster_folder",)),
    "seeds": _Check(_check_seeds, ("cluster_folder", "cluster_key", "ports")),
    "location": _Check(_check_location, ("cluster_folder",)),
    "agent": _Check(_check_agent, ("cluster_folder",)),
    "mode": _Check(_check_mode, ("cluster_folder",), for_nodes=True),
    "release": _Check(_check_release, ("cluster_folder",), for_nodes=True),
    "health": _Check(_check_health, ("cluster_folder",), for_nodes=True),
}


def run_checks(subject: CheckedMember, skipped: Collection[str] = ()) -> dict[str, Finding]:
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
