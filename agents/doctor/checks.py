"""The doctor's checks. Each is a function of the member, and `run_checks` runs them in order."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import trio

from rackbank import __version__
from rackbank.agents import json_files
from rackbank.agents.adoption.release import AGENT_UNIT, UNIT_FOLDER
from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import ReleaseMarker
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.cgroup import find_cgroup, find_folders, read
from rackbank.agents.cgroups.home import check_home_parent, has_systemd
from rackbank.agents.cgroups.memory import has_limit_file
from rackbank.agents.cluster_folder import CLUSTER_KEY, OPERATOR_KEY
from rackbank.agents.daemon.location import find_own_host
from rackbank.agents.doctor import CHECKS
from rackbank.agents.doctor.probes import CheckedMember, ProbeResult, probe
from rackbank.agents.doctor.scheduler import NoWeights, bpf_scheduler, follows_weights
from rackbank.agents.folders import CONFIGURATION, DEV_PLAN, SYSTEM_CLUSTER
from rackbank.agents.network.addresses import family_of, is_loopback, resolve_seeds, udp_socket
from rackbank.agents.network.endpoint import listen_error_text
from rackbank.agents.state_folder import load_documents, peek_at_keyring, peek_at_record
from rackbank.common.errors import Failure, RackbankError, listed
from rackbank.policy.classes import Policy
from rackbank.policy.matching import CgroupMatcher
from rackbank.topology.address import split_address
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers import read_topology

_REMEDIES = {
    ProbeResult.NO_UDP: "let UDP through the firewalls, on the same port as TCP",
    ProbeResult.NO_TCP: "let TCP through the firewalls, on the same port as UDP",
    ProbeResult.OTHER_KEY: "copy the operator's cluster folder here again",
    ProbeResult.REFUSES: "start the agent there, or correct the seed's port",
    ProbeResult.SILENT: "see that it is up, and that firewalls pass its port for both UDP and TCP",
    ProbeResult.UNRESOLVED: f"correct the name in {CONFIGURATION}, or give an address",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check, with a remedy unless it is ok. The fields are keys of `--json`."""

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


def _check_cluster_folder(member: CheckedMember) -> Finding:
    member.folder.load_documents()
    # The configuration names the operator's public key, so whoever can write it can sign policy.
    for path in (member.cluster, member.cluster / CONFIGURATION):
        if path.stat().st_mode & stat.S_IWOTH:
            return failed(f"every user here may change {path}", "run chmod o-w on it")
    return ok(f"{member.cluster} is of cluster {member.folder.configuration.id}")


def _check_cluster_key(member: CheckedMember) -> Finding:
    path = member.cluster / CLUSTER_KEY
    if path.exists() and not os.access(path, os.R_OK):
        return failed(f"{path} can't be read", "run this as root, or as the agent's user")
    key = member.folder.cluster_key()
    if key.id in peek_at_keyring(member.state, key.cluster_id).retired:
        text = f"{path} has been retired, and only the state folder has its successor"
        return warning(text, f"copy the operator's {CLUSTER_KEY} here")
    return ok(f"key {key.id}, with mode {stat.S_IMODE(path.stat().st_mode):o}")


def _check_operator_key(member: CheckedMember) -> Finding | None:
    if (member.cluster / DEV_PLAN).exists():
        return None
    folder = (member.cluster / OPERATOR_KEY).parent
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in sorted(folder.iterdir()):
            if ".key" in path.name and path.stat().st_mode & stat.S_IRWXO:
                return failed(f"every user here has access to {path}", "run chmod 600 on it")
        if keys := sorted(path.name for path in folder.iterdir() if ".key" in path.name):
            if member.is_standalone:
                return ok(f"in {folder}, for changing this machine's policy")
            text = f"{folder} holds {listed(keys)}, so root on this machine can change the policy"
            remedy = f"keep that folder only where you operate from, and out of {SYSTEM_CLUSTER}"
            return warning(text, remedy)
    return ok("not in the cluster folder")


def _check_state(member: CheckedMember) -> Finding | None:
    if (member.cluster / DEV_PLAN).exists():
        return None
    path = member.state
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        remedy = "run this as root, or choose another with --state"
        return failed(f"{nearest} is not a folder that can be written", remedy)
    try:
        record = peek_at_record(path)
    except json_files.CorruptFile:
        return warning(f"{path} holds a damaged file", "start the agent, which sets it aside")
    if record and record.cluster_id != member.folder.configuration.id:
        remedy = "run `rackbank release`, then remove that folder; or choose another with --state"
        return failed(f"{path} belongs to cluster {record.cluster_id}", remedy)
    if not os.statvfs(nearest).f_bavail:
        return warning(f"the disk of {path} is full", "free some, or changes won't be stored")
    return ok(f"{path} can be written")


def _check_cgroups(member: CheckedMember) -> Finding:
    for flag, path in (("--cgroup", member.cgroup), ("--adopt-under", member.adopt_under)):
        if path and not find_cgroup(path=path).exists():
            return failed(f"there is no cgroup {path}", f"make it, or name another with {flag}")
    return ok(f"version {find_cgroup().version}")


def _check_delegation(member: CheckedMember) -> Finding | None:
    # A running agent has passed this, perhaps with more rights than we have.
    if member.greeting or member.chart:
        return None
    parent = check_home_parent(member.cgroup)
    return ok(f"the agent may make cgroups with weights beneath {parent}")


def _check_scheduler(member: CheckedMember) -> Finding | None:
    name, unload = bpf_scheduler(), "unload it, or load one that implements cpu.weight"
    try:
        # The trial makes cgroups, which a pod can't do beneath its own.
        follows = None if member.chart else follows_weights(find_cgroup(path=member.cgroup))
    except NoWeights:
        return failed("cgroups have no weights", "boot a kernel with CONFIG_FAIR_GROUP_SCHED")
    scheduler = f"the sched_ext scheduler {name}" if name else "the kernel's scheduler"
    if follows:
        return ok(f"{scheduler} follows weights")
    if follows is None:
        remedy = "run this as root, to try it"
        return warning(f"{scheduler} may ignore weights", remedy) if name else None
    remedy = unload if name else "boot a kernel with the standard scheduler"
    return failed(f"{scheduler} ignores weights, so shares would do nothing", remedy)


def _check_pressure(member: CheckedMember) -> Finding:
    if find_cgroup(path=member.cgroup).waiting_s():
        return ok("the kernel counts each cgroup's waiting time")
    return ok("cpu.pressure is missing, so waiting time is read from each class's threads")


def _check_systemd(member: CheckedMember) -> Finding | None:
    """Weights are set through systemd only on cgroup v2."""
    if member.no_adopt or not (has_systemd() and find_cgroup().version == 2):
        return None
    with contextlib.closing(Systemd()) as bus:
        bus.check()
    return ok("it answers on the system bus")


def _policy_of(member: CheckedMember) -> Policy:
    documents = member.folder.load_documents()
    with contextlib.suppress(RackbankError, OSError):  # The state folder has its own check.
        load_documents(member.state, documents)
    return documents.policy


def _check_memory(member: CheckedMember) -> Finding | None:
    """Applies only if the policy has `node_memory_max`."""
    if not _policy_of(member).has_memory_max:
        return None
    path = member.adopt_under or member.cgroup or "/"
    cgroup, useless = find_cgroup(path=path), "so node_memory_max would do nothing"
    if cgroup.version == 2:
        if "memory" in read(f"{cgroup.cpu}/cgroup.controllers").split():
            return ok("the memory controller is available")
        remedy = "boot with cgroup_enable=memory, or delegate it to this cgroup"
        return failed(f"{cgroup.cpu} hasn't been given the memory controller, {useless}", remedy)
    if not (folder := find_folders(path=path).get("memory")):
        remedy = "boot with cgroup_enable=memory, and mount it"
        return failed(f"no hierarchy with the memory controller is mounted, {useless}", remedy)
    if not os.access(folder, os.W_OK):
        return failed(f"{folder} can't be written, {useless}", "make it, or run this as root")
    if not has_limit_file(1, folder, "swap") and len(read("/proc/swaps").splitlines()) > 1:
        text = (
            "swap isn't accounted, so work that outgrows node_memory_max crawls instead of ending"
        )
        return warning(text, "boot with swapaccount=1")
    return ok("the memory controller is available")


def _check_slurm(member: CheckedMember) -> Finding | None:
    """Applies only if the policy has keys for Slurm's jobs."""
    matcher = CgroupMatcher(_policy_of(member))
    if member.no_adopt or not matcher.finds_jobs:
        return None
    from rackbank.agents.slurm.doctor import check_jobs

    text, remedy = check_jobs(matcher, CgroupScanner.of_this_machine(member.adopt_under or "/"))
    return warning(text, remedy) if remedy else ok(text)


def _check_ports(member: CheckedMember) -> Finding | None:
    if member.running:
        return ok(f"the agent listens on {member.own_address}")
    if member.greeting:
        return None
    address = member.own_address
    try:
        with udp_socket(address) as datagrams:
            datagrams.bind(split_address(address))
        socket.create_server(split_address(address), family=family_of(address)).close()
    except OSError as error:
        raise Failure(listen_error_text(address, error)) from None
    if is_loopback(address) and member.address is None and not member.is_standalone:
        remedy = "give another with --address"
        return warning(f"{address} is free, but no other machine can reach it", remedy)
    return ok(f"{address} is free, for UDP and TCP")


def _check_seeds(member: CheckedMember) -> Finding | None:
    if member.is_standalone:
        return None
    if not member.seeds:
        remedy = f"list some in {CONFIGURATION}, or give --join"
        remedy = "see the check `kubernetes`" if member.chart else remedy
        return warning("there are none, so this member finds no other by itself", remedy)
    own = member.own_address
    resolved = resolve_seeds(member.seeds, member.folder.configuration.port, own)
    others = {seed: addresses for seed, addresses in resolved.items() if own not in addresses}
    if not others:
        return ok("this member is the only one")
    results = trio.run(_probe_all, member, others)
    problems = {seed: results[seed] for seed in others if results[seed] is not ProbeResult.ANSWERS}
    if not problems:
        return ok(f"reached {', '.join(others)}, on UDP and TCP")
    text = ", ".join(f"{seed} {result.value}" for seed, result in problems.items())
    remedy = "; ".join(dict.fromkeys(_REMEDIES[result] for result in problems.values()))
    is_seed = len(others) < len(resolved)
    has_remote_peer = any(
        each["state"] == "alive" and split_address(each["address"])[0] != split_address(own)[0]
        for each in member.status["members"]
    )
    can_join = is_seed or has_remote_peer or len(problems) < len(others)
    return (warning if can_join else failed)(text, remedy)


async def _probe_all(member: CheckedMember, seeds: dict[str, list[str]]) -> dict[str, ProbeResult]:
    """Returns, for each seed, the best result among its addresses."""
    folder_key = member.folder.cluster_key()
    keys = peek_at_keyring(member.state, folder_key.cluster_id).with_folder_key(folder_key)
    results = dict.fromkeys(seeds, ProbeResult.UNRESOLVED)

    async def probe_one(seed: str, address: str) -> None:
        result = await probe(address, member.own_address, keys)
        results[seed] = min(results[seed], result, key=list(ProbeResult).index)

    async with trio.open_nursery() as nursery:
        for seed, addresses in seeds.items():
            for address in addresses:
                nursery.start_soon(probe_one, seed, address)
    return results


def _check_location(member: CheckedMember) -> Finding | None:
    if member.is_standalone:
        return None
    wanted = member.location
    if member.topology:
        topology = read_topology(member.topology, member.labels)
        host, tried = find_own_host(topology, member.name, member.own_address)
        if host is None:
            text = f"{member.topology} doesn't list this machine, as {' or '.join(tried)}"
            remedy = "add it there" + ("" if wanted else ", or give --location")
            return (warning if wanted else failed)(text, remedy)
        wanted = host.location
    actual = member.running["location"] if member.running else wanted or DEFAULT_LOCATION
    if wanted and actual != wanted:
        return warning(f"the agent runs at {actual}, and not at {wanted}", "restart it")
    if actual == DEFAULT_LOCATION:
        remedy = "give --location or --topology, so that managers follow the racks"
        if member.chart:
            remedy = "give the node the chart's topologyLabels, and delete the agent's pod"
        return warning(f"{actual}, which it shares with every machine that has none", remedy)
    return ok(actual)


def _check_kubernetes(member: CheckedMember) -> Finding | None:
    """Applies only on a node of Kubernetes. An API server that fails stops no agent."""
    from rackbank.agents.kubernetes.doctor import check_api

    if member.no_adopt or not (found := check_api(member.kubeconfig, member.kubernetes_node)):
        return None
    text, remedy = found
    return warning(text, remedy) if remedy else ok(text)


def _check_agent(member: CheckedMember) -> Finding:
    unit = "rackbank-manager" if member.manager_only else "rackbank-agent"
    if member.greeting is None:
        remedy = f"run `systemctl start {unit}`; if it stops again, see `journalctl -u {unit}`"
        if not (member.manager_only or (UNIT_FOLDER / AGENT_UNIT).exists()):
            remedy = "run `rackbank install`, or `rackbank agent`"
        return warning("none answers on this machine", remedy)
    name, running = member.greeting["name"], member.running
    if not member.greeting["in_tree"] or running is None:
        remedy = f"give it a few seconds, then see `journalctl -u {unit}`"
        return failed(f"{name} runs, but is not in the tree", remedy)
    if running["disk_failing"]:
        return failed(f"{name} can't store what the operator signs", "free or repair its disk")
    if running["release"] != __version__:
        text = f"{name} runs release {running['release']}, but {__version__} is installed"
        return warning(text, f"run `systemctl restart {unit}`")
    alive = sum(each["state"] == "alive" for each in member.status["members"])
    return ok(f"{name} is in a tree of {alive:,} alive")


def _check_mode(member: CheckedMember) -> Finding | None:
    if not (running := member.running):
        return None
    name, mode = running["name"], running["mode"]
    if running.get("drained"):
        remedy = f"run `rackbank undrain {name}`"
        return warning(f"{mode}, but drained, so it refuses new work", remedy)
    if mode == "observe":
        where = "" if member.is_standalone else " where the operator key is"
        remedy = f"when you are ready, run `rackbank mode banking`{where}"
        if member.chart:
            remedy = "when you are ready, run `helm upgrade --reuse-values --set mode=banking`"
        return warning("observe, so nothing is enforced here", remedy)
    return ok(mode)


def _check_release(member: CheckedMember) -> Finding:
    if ReleaseMarker(member.state).is_set() or (member.running or {}).get("released"):
        remedy = "when you are ready, run `rackbank release --undo` here"
        return warning("this node is released, so its weights are left alone in every mode", remedy)
    return ok("this node isn't released")


def _check_health(member: CheckedMember) -> Finding | None:
    """Reports the node's health check, which runs only when jobs are enabled."""
    if not member.greeting or (fault := member.greeting.get("fault")) is None:
        return None
    if fault:
        remedy = "fix that; the agent looks again every few seconds"
        return warning(f"this node takes no new leases, as {fault}", remedy)
    return ok("this node is fit for jobs")


class _Check(NamedTuple):
    """A check, the checks that it needs to have passed, and whether managers skip it."""

    run: Callable[[CheckedMember], Finding | None]
    """Returns None where the check doesn't apply."""
    needs: tuple[str, ...] = ()
    for_nodes: bool = False


_CHECKS = {
    "cluster_folder": _Check(_check_cluster_folder),
    "cluster_key": _Check(_check_cluster_key, ("cluster_folder",)),
    "operator_key": _Check(_check_operator_key),
    "state": _Check(_check_state, ("cluster_folder",)),
    "cgroups": _Check(_check_cgroups, for_nodes=True),
    "delegation": _Check(_check_delegation, ("cgroups",), for_nodes=True),
    "scheduler": _Check(_check_scheduler, ("cgroups", "delegation"), for_nodes=True),
    "pressure": _Check(_check_pressure, ("cgroups", "delegation"), for_nodes=True),
    "systemd": _Check(_check_systemd, ("cgroups",), for_nodes=True),
    "memory": _Check(_check_memory, ("cluster_folder", "cgroups"), for_nodes=True),
    "slurm": _Check(_check_slurm, ("cluster_folder", "cgroups"), for_nodes=True),
    "ports": _Check(_check_ports, ("cluster_folder",)),
    "seeds": _Check(_check_seeds, ("cluster_folder", "cluster_key", "ports")),
    "location": _Check(_check_location, ("cluster_folder",)),
    "kubernetes": _Check(_check_kubernetes, for_nodes=True),
    "agent": _Check(_check_agent, ("cluster_folder",)),
    "mode": _Check(_check_mode, ("cluster_folder",), for_nodes=True),
    "release": _Check(_check_release, ("cluster_folder",), for_nodes=True),
    "health": _Check(_check_health, ("cluster_folder",), for_nodes=True),
}


def run_checks(member: CheckedMember, skipped: Collection[str] = ()) -> dict[str, Finding]:
    """Runs the checks, leaving out any that depends on a failed check."""
    findings: dict[str, Finding] = {}
    for name in CHECKS:
        check = _CHECKS[name]
        is_blocked = any(findings[n].result == "failed" for n in check.needs if n in findings)
        if name in skipped or is_blocked or (check.for_nodes and member.manager_only):
            continue
        try:
            finding = check.run(member)
        except (RackbankError, OSError) as error:
            text, _, remedy = str(error).partition("; ")  # rackbank's errors end in their remedy.
            finding = failed(text, remedy or "fix that, or run this as the agent's user")
        if finding:
            findings[name] = finding
    return findings
