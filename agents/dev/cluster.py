"""Starts and stops a dev cluster's agents, and injects the faults of `rackbank dev`.

Ctrl-C at any moment leaves nothing half made. Beside the usual files, the cluster folder holds
`dev.json` (the plan), `faults.json`, `run/` (the sockets), `vms/` (VMs' disks) and `members/NAME/`
(each member's state, and its `agent.log`).
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

import psutil

from rackbank.agents import json_files
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.cgroups.signal_enforcer import descendants, recorded_processes
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.cluster_folder import FILES, POLICY, ClusterFolder, create_cluster_folder
from rackbank.agents.dev.plan import DevPlan, PlannedMember
from rackbank.agents.folders import DEV_MEMBERS, DEV_PLAN, DEV_VMS
from rackbank.agents.jobs.leases import clear_leases
from rackbank.agents.network.faults import FAULTS, RELOAD_S, FaultsFile, read_faults
from rackbank.agents.network.local_client import ask
from rackbank.agents.state_folder import MemberRecord, read_record, running_pid, wipe_state
from rackbank.common.errors import BadInput, Failure, RackbankError, quoted, suggestion
from rackbank.common.serialization import as_dict
from rackbank.common.text import read_text
from rackbank.topology.hostlist import target_domain, target_members
from rackbank.topology.location import domains

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
SEEDS = 3
_START_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 5.0
_WORK_GRACE_S = 2.0
_POLL_S = 0.05


class DevCluster:
    """A dev cluster's folder, and the agent processes that run from it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.kept_policy: Path | None = None
        """Where `up` moved the previous cluster's `policy.toml`, if the user had edited it."""
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def plan(self) -> DevPlan:
        if not (self.folder / DEV_PLAN).exists():
            raise BadInput(
                f"{self.folder} is not a dev cluster; make one with `rackbank dev up`, "
                "or name its folder with --cluster"
            )
        return json_files.load(self.folder / DEV_PLAN, DevPlan)

    def up(self, plan: DevPlan, policy_text: str, period_s: float) -> None:
        """Starts the agents and waits for the tree. If that fails, nothing is left running."""
        self._clear()
        seeds = [member.address for member in plan.members[:SEEDS]]
        with uninterruptible():
            create_cluster_folder(self.folder, policy_text, seeds, period_s)
            json_files.save(self.folder / DEV_PLAN, as_dict(plan))
        with interruptible():
            try:
                # A few at a time: a machine that is busy starting agents starves the running ones.
                batch = 2 * (os.cpu_count() or 1)
                for first in range(0, len(plan.members), batch):
                    self._launch(plan, plan.members[first : first + batch])
                self._wait("the tree to form", lambda: self._has_formed(plan), 20 * period_s)
            except BaseException:
                self.down()
                raise

    def member(self, name: str) -> PlannedMember:
        members = {member.name: member for member in self.plan().members}
        if name not in members:
            raise BadInput(f"this dev cluster has no {quoted(name)}; {suggestion(name, members)}")
        return members[name]

    def pid(self, name: str) -> int | None:
        return running_pid(self._state(name))

    def start(self, name: str, *, wipe: bool = False, location: str | None = None) -> None:
        plan, member = self.plan(), self.member(name)
        # A member that was killed a moment ago may not have exited yet.
        if not self._ends_within(1.0, [name]):
            pid = self.pid(name)
            raise Failure(f'member "{name}" is already running, as process {pid}; end that first')
        if wipe:
            wipe_state(self._state(name))
        if location:
            member = replace(member, location=location)
            members = tuple(member if each.name == name else each for each in plan.members)
            json_files.save(self.folder / DEV_PLAN, as_dict(replace(plan, members=members)))
        self._launch(plan, (member,))

    def end(self, names: list[str], signal_number: int) -> None:
        """Stops agents with a signal, or SIGKILL if that fails. Their work keeps running."""
        with uninterruptible():
            self.signal(names, signal_number)
            self.signal(names, signal.SIGCONT)
            if not self._ends_within(_STOP_TIMEOUT_S + 0.1 * len(names), names):
                self.signal(names, signal.SIGKILL)
                self._ends_within(_STOP_TIMEOUT_S, names)

    def down(self) -> tuple[int, int]:
        """Ends the agents and their work. Returns how many agents and other processes ran."""
        names = [member.name for member in self.plan().members]
        with uninterruptible():
            agents = sum(self.pid(name) is not None for name in names)
            self.end(names, signal.SIGTERM)
            homes, work = [], []
            for name in names:
                record = MemberRecord(ClusterFolder.open(self.folder).configuration.id)
                with contextlib.suppress(BadInput):
                    record = read_record(self._state(name)) or record
                dismiss_cleanup(self._state(name))
                work += [process for _, process in recorded_processes(record.work)]
                if home := HomeCgroup.find(home_name(record.cluster_id, name), record.work):
                    homes.append(home)
            work += descendants(work)
            for pid in (pid for home in homes for pid in home.work_pids()):
                with contextlib.suppress(psutil.Error):
                    work.append(psutil.Process(pid))
            _end_work(work)
            for home in homes:
                home.destroy()
            for name in names:
                clear_leases(self._state(name))
            shutil.rmtree(self.folder / "run", ignore_errors=True)
            (self.folder / FAULTS).unlink(missing_ok=True)
        return agents, len(work)

    def uses_signals(self) -> bool:
        records = [read_record(self._state(member.name)) for member in self.plan().members]
        return any(record and record.work.get("enforcer") == "signals" for record in records)

    def _state(self, name: str) -> Path:
        return self.folder / DEV_MEMBERS / name

    def _clear(self) -> None:
        """Removes an earlier dev cluster's own files, and refuses any other folder."""
        try:
            if (self.folder / DEV_PLAN).exists():
                if any(self.pid(member.name) for member in self.plan().members):
                    raise Failure(f"{self.folder} is already up; run `rackbank dev down` first")
                self.down()
                self._keep_edited_policy()
                for name in (DEV_MEMBERS, DEV_VMS):
                    shutil.rmtree(self.folder / name, ignore_errors=True)
                for name in (*FILES, DEV_PLAN):
                    (self.folder / name).unlink(missing_ok=True)
            elif self.folder.exists() and any(self.folder.iterdir()):
                raise BadInput(
                    f"{self.folder} wasn't made by `dev up`, so it is left alone; "
                    "name a new folder with --cluster"
                )
        except OSError as error:
            message = f"{self.folder}: {error.strerror}; name another with --cluster"
            raise BadInput(message) from None

    def _keep_edited_policy(self) -> None:
        path = self.folder / POLICY
        with contextlib.suppress(BadInput):
            first = ClusterFolder.open(self.folder).load_documents().in_force["policy"]
            if read_text(path) == first.text:
                return
        if path.exists():
            self.kept_policy = path.replace(self.folder / f"policy-{int(time.time())}.toml")

    def _launch(self, plan: DevPlan, members: tuple[PlannedMember, ...]) -> None:
        for member in members:
            state = self._state(member.name)
            state.mkdir(parents=True, exist_ok=True)
            options = {
                "cluster": self.folder,
                "state": state,
                "name": member.name,
                "location": member.location,
                "address": member.address,
                "cpus": not member.manager_only and plan.cpus,
                "pin": ",".join(map(str, member.pinned)),
                "http": member.http,
                "cache-size": plan.cache_size,
                "signals": "always" if plan.signals else "fallback",
            }
            command = [sys.executable, "-m", "rackbank", "agent", "--no-adopt"]
            command += [f"--{flag}={value}" for flag, value in options.items() if value]
            command += [] if plan.use_pressure else ["--no-pressure"]
            command += [f"--dev-uid={os.geteuid()}"] if plan.jobs else []
            command += ["--manager-only"] if member.manager_only else []
            with uninterruptible(), (state / "agent.log").open("ab") as log:
                self._children[member.name] = subprocess.Popen(
                    command, stdin=DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
                )
        self._wait("the agents to answer", lambda: all(self._answers(m.name) for m in members))

    def _answers(self, name: str) -> bool:
        with contextlib.suppress(RackbankError):
            ask(self.folder, "Ping", member=name)
            return True
        return False

    def _has_formed(self, plan: DevPlan) -> bool:
        with contextlib.suppress(RackbankError):
            return self._is_one_tree(plan) and self._counts_every_node(plan)
        return False

    def _is_one_tree(self, plan: DevPlan) -> bool:
        status = ask(self.folder, "GetStatus")
        alive = [member for member in status["members"] if member["state"] == "alive"]
        seats = {domain for member in plan.members for domain in domains(member.location)}
        return len(alive) == len(plan.members) and len(status["managers"]) == len(seats)

    def _counts_every_node(self, plan: DevPlan) -> bool:
        """Whether the root's totals have all the nodes. A rack's report lags behind its members."""
        rows = ask(self.folder, "GetBreakdown", by="node")["rows"]
        if len(rows) < sum(not member.manager_only for member in plan.members):
            return False
        # Capacities are measured anew in each period, so the sums needn't be equal.
        least = sum(row["capacity"] for row in rows) - min(row["capacity"] for row in rows) / 2
        return bool(ask(self.folder, "GetShares")["capacity"] >= least)

    def _wait(self, what: str, condition: Callable[[], bool], extra_s: float = 0.0) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S + extra_s
        while not condition():
            for name, child in self._children.items():
                if child.poll() is not None:
                    log = self._state(name) / "agent.log"
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise Failure(f'member "{name}" stopped: {last} (see {log})')
            if time.monotonic() > deadline:
                raise Failure(f"gave up waiting for {what}; see the logs in {self.folder}/members")
            time.sleep(_POLL_S)

    def signal(self, names: list[str], signal_number: int) -> None:
        for name in names:
            # A child that is still starting hasn't taken its lock yet.
            if (child := self._children.get(name)) and child.poll() is None:
                child.send_signal(signal_number)
            elif pid := self.pid(name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal_number)

    def _ends_within(self, seconds: float, names: list[str]) -> bool:
        deadline = time.monotonic() + seconds
        children = [self._children[name] for name in names if name in self._children]
        while [c for c in children if c.poll() is None] or any(map(self.pid, names)):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        for name in names:
            self._children.pop(name, None)
        return True


def _end_work(work: list[psutil.Process]) -> None:
    """Sends SIGTERM, and after a grace SIGKILL to whatever is left, with its new children."""
    for process in work:
        with contextlib.suppress(psutil.Error):
            process.terminate()
            process.resume()
    deadline = time.monotonic() + _WORK_GRACE_S
    while (work := [*filter(_is_running, work)]) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    for process in [*work, *descendants(work)]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread receives signals.
        return
    before = [signal.signal(signal_number, handler) for signal_number in _SIGNALS]
    try:
        yield
    finally:
        for signal_number, earlier in zip(_SIGNALS, before, strict=True):
            signal.signal(signal_number, earlier)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raises KeyboardInterrupt at the first signal only, so that clean-up isn't interrupted."""
    raised = False

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise KeyboardInterrupt

    with _handled_by(interrupt):
        yield


@contextlib.contextmanager
def uninterruptible() -> Iterator[None]:
    """Defers signals until the block ends. A signal mask would be inherited by children."""
    deferred: list[int] = []
    with _handled_by(lambda signal_number, _frame: deferred.append(signal_number)):
        yield
    for signal_number in deferred[:1]:
        signal.raise_signal(signal_number)


class FaultInjector:
    """Kills, pauses, starts and cuts off members, as a simulator scenario's `[[faults]]` do.

    A target is a hostlist, a domain or a domain's manager. `end`, `pause` and `cut` return the
    members that they affected.
    """

    def __init__(self, cluster: DevCluster) -> None:
        self._cluster = cluster
        self._members = {member.name: member for member in cluster.plan().members}

    def end(self, target: str, signal_number: signal.Signals) -> list[str]:
        names = self.running(target)
        self._cluster.end(names, signal_number)
        return names

    def start(self, target: str, *, wipe: bool, location: str | None) -> None:
        """Starts the target's stopped members. It is an error if all are running."""
        names = self._resolve(target)
        for name in [each for each in names if not self._cluster.pid(each)] or names[:1]:
            self._cluster.start(name, wipe=wipe, location=location)

    def pause(self, target: str, seconds: float) -> list[str]:
        names = self.running(target)
        with interruptible():
            try:
                self._cluster.signal(names, signal.SIGSTOP)
                time.sleep(seconds)
            finally:
                with uninterruptible():
                    self._cluster.signal(names, signal.SIGCONT)
        return names

    def cut(self, target: str, to: str | None = None, *, both_ways: bool = False) -> list[str]:
        """Drops what the target sends to `to`, or to everyone else."""
        names = self._resolve(target)
        others = self._resolve(to) if to else [name for name in self._members if name not in names]
        if not any(source != other for source in names for other in others):
            if to:
                raise BadInput(f"both ends of the cut are {names[0]}; name another with --to")
            raise BadInput(f"{quoted(target)} leaves nobody to be cut off from; name fewer")
        faults = read_faults(self._cluster.folder)
        for sources, targets in [(names, others), (others, names)][: 1 + both_ways]:
            addresses = {self._members[name].address for name in targets}
            for source in (self._members[name].address for name in sources):
                faults.cuts[source] = sorted({*faults.cuts.get(source, ()), *addresses} - {source})
        self._apply(faults)
        return names

    def set_loss(self, probability: float) -> None:
        self._apply(FaultsFile(read_faults(self._cluster.folder).cuts, probability))

    def heal(self) -> None:
        self._apply(FaultsFile())

    def _apply(self, faults: FaultsFile) -> None:
        json_files.save(self._cluster.folder / FAULTS, as_dict(faults))
        time.sleep(RELOAD_S)

    def running(self, target: str) -> list[str]:
        if not (names := [name for name in self._resolve(target) if self._cluster.pid(name)]):
            raise Failure(f"{quoted(target)} isn't running; start it with `rackbank dev start`")
        return names

    def _resolve(self, target: str) -> list[str]:
        locations = {name: member.location for name, member in self._members.items()}
        known = sorted({domain for each in locations.values() for domain in domains(each)})
        if (domain := target_domain(target)) not in (None, *known):
            raise BadInput(f"there is no domain {quoted(domain)}; {suggestion(str(domain), known)}")
        names = target_members(target, locations, self._managers_of)
        if not names and domain is None:
            raise BadInput(f"{quoted(target)} names nobody; write a hostlist such as r1n[1-2]")
        for name in names:
            self._cluster.member(name)
        return names

    def _managers_of(self, domain: str) -> list[str]:
        managers = ask(self._cluster.folder, "GetStatus")["managers"]
        if names := [each["member"] for each in managers if each["domain"] == domain]:
            return names
        raise Failure(f"{domain} has no manager just now; try again in a few seconds")
