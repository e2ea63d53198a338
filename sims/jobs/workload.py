"""A scenario's jobs: creates their input files, submits them, and records how each one does.

Running tasks become demand on the simulated machines, so banking sees them like any other load.
"""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from rackbank.common.rpc import ErrorReply
from rackbank.common.serialization import as_dict
from rackbank.common.sizes import parse_size
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.policy.file import shares_as_toml
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.leases.messages import CreateLease, ResourceRequest, User
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.local_requests import SubmitJob
from rackbank.scheduling.resources import Resources, millicores_of
from rackbank.scheduling.staging.inputs import TaskInput
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.world import World
from rackbank.sims.jobs.runner import TaskBehaviour, run_for_last_argument
from rackbank.sims.jobs.schedulers import SchedulerDriver
from rackbank.sims.jobs.storage import SimFile, StorageHardware
from rackbank.sims.scenario.reader import STEPS_PER_PERIOD, Scenario
from rackbank.sims.scenario.tables import DataTable, SubmitTable
from rackbank.sims.scenario.timeline import DemandChange
from rackbank.topology.blocks import REPLICATED
from rackbank.topology.inventory import LocalBlock

_ChangeLoad = Callable[[list[DemandChange]], None]
_ROOT = User(0, 0, (0,), "root", ("root",))
"""Submits every job, since nobody else may use any owner's instance."""


@dataclass(slots=True)
class SimJobStatus:
    """The progress of one `[[submit]]` table's job, as `rackbank sim` prints it."""

    service_class: str
    tasks: int
    submitted: float
    started: float | None = None
    finished: float | None = None
    state: str = "waiting"
    succeeded: int = 0
    attempts: int = 0
    reason: str = ""

    def as_json(self) -> dict[str, object]:
        fields = {k: round(v, 6) if isinstance(v, float) else v for k, v in as_dict(self).items()}
        return {"class": fields.pop("service_class"), **fields}


def policy_with_jobs(scenario: Scenario) -> str:
    """The scenario's policy as TOML, with jobs enabled and open to root."""
    table = scenario.file.jobs
    rules = as_dict(scenario.policy.jobs) | (table.model_dump(exclude_unset=True) if table else {})
    rules |= {"enabled": True, "root": True}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in rules.items() if value is not None]
    return f"{shares_as_toml(scenario.policy)}[jobs]\n{''.join(lines)}"


class ReplicaPlacer:
    """Chooses the nodes for a file's replicas as HDFS does.

    The first goes anywhere, the second to another rack, and the rest to that rack while they fit.
    """

    def __init__(self, schedulers: SchedulerDriver, rng: random.Random) -> None:
        hosts = [each.agent.host for each in schedulers.hosts.values()]
        self._racks = {host.name: host.location for host in hosts if not host.manager_only}
        self._names, self._rng = list(self._racks), rng

    def homes(self, copies: int) -> tuple[str, ...]:
        racks, homes = self._racks, [self._rng.choice(self._names)]
        while len(homes) < min(copies, len(racks)):
            others = [name for name in self._names if name not in homes]
            preferred = [n for n in others if (racks[n] == racks[homes[-1]]) == (len(homes) > 1)]
            homes.append(self._rng.choice(preferred or others))
        return tuple(homes)


class JobWorkload:
    """Runs a scenario's jobs on real schedulers, and reports their load to `change_load`."""

    def __init__(
        self, world: World, members: MemberDriver, scenario: Scenario, change_load: _ChangeLoad
    ) -> None:
        self._clock, self._specs, self._change_load = world.clock, scenario.hosts, change_load
        self._step_s = scenario.file.period / STEPS_PER_PERIOD
        storage = scenario.file.storage
        rates = (bits / 8 for bits in (storage.disk, storage.port, storage.uplink, storage.archive))
        hardware = StorageHardware._make([*rates, parse_size(storage.cache)])
        self._schedulers = SchedulerDriver(world, members, script=self._on_start, hardware=hardware)
        self._placer = ReplicaPlacer(self._schedulers, world.rng("data"))
        self._inputs: dict[str | None, tuple[TaskInput, ...]] = {
            name: tuple(self._make_files(number, table))
            for number, (name, table) in enumerate(scenario.file.data.items())
        }
        self.statuses: list[SimJobStatus] = []
        self._unfinished: dict[str, tuple[SimJobStatus, list[str]]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        """For each job: when its first attempt began, and how many attempts have begun."""
        self._load: Counter[tuple[str, str]] = Counter()
        for table in scenario.file.submit:
            tasks = table.tasks * (len(self._inputs.get(table.input, ())) or 1)
            self.statuses.append(status := SimJobStatus(table.service_class, tasks, table.at))
            self._clock.at(table.at, self._submit, table, status)
        self._clock.at(0.0, self._poll)

    def _make_files(self, number: int, table: DataTable) -> Iterator[TaskInput]:
        length = parse_size(table.size)
        for path in (f"/data/{number}/{file}" for file in range(table.files)):
            if table.copies:
                homes = self._placer.homes(table.copies)
                yield add_node_file(self._schedulers, path, length, homes)
            else:
                yield add_remote_file(self._schedulers, path, length)

    def _submit(self, table: SubmitTable, status: SimJobStatus) -> None:
        size = Resources(millicores_of(table.cpus or 0), parse_size(table.memory or "0"))
        request = ResourceRequest(table.service_class, size, together=table.together)
        argv = b"task", b"%r" % table.seconds
        command = TaskCommand(argv, {}, b"/", is_watched=table.speculate)
        inputs = self._inputs.get(table.input, ())
        spec = JobSpec("task", request, command, status.tasks, inputs=inputs)
        if name := next((n for n, each in self._schedulers.hosts.items() if each.is_up), None):
            status.reason = "the member that it was submitted to hasn't answered"
            self._schedulers.request(name, SubmitJob(spec), partial(self._on_reply, status), _ROOT)
        else:
            self._on_reply(status, ErrorReply("no member was running"))

    def _on_reply(self, status: SimJobStatus, reply: LocalReply | ErrorReply) -> None:
        if isinstance(reply, ErrorReply):
            status.state, status.reason = "refused", reply.text
        else:
            replicas = reply.data["holders"]
            assert isinstance(replicas, list)
            self._unfinished[str(reply.data["id"])] = status, replicas

    def _on_start(self, create: CreateLease, task: int, command: TaskCommand) -> TaskBehaviour:
        first_at, count = self._starts.get(create.lease.owner, (self._clock.now, 0))
        self._starts[create.lease.owner] = first_at, count + 1
        seconds = run_for_last_argument(create, task, command).seconds
        return TaskBehaviour(seconds * self._specs[create.lease.node].slowdown)

    def _poll(self) -> None:
        """Turns the running tasks into demand, and updates every unfinished job's status."""
        now, load = self._clock.now, Counter[tuple[str, str]]()
        for name, each in self._schedulers.hosts.items():
            for lease in (r.create.lease for r in each.runners.values() if r.queue.running):
                load[name, lease.service_class] += lease.size.millicores
        changes = [
            DemandChange(now, key[1], [key[0]], (load[key] - self._load[key]) / 1000)
            for key in sorted({*load, *self._load})
            if load[key] != self._load[key]
        ]
        self._load = load
        if changes:
            self._change_load(changes)
        for job, (status, replicas) in list(self._unfinished.items()):
            self._update(job, status, replicas)
        self._clock.at(now + self._step_s, self._poll)

    def _update(self, job: str, status: SimJobStatus, replicas: list[str]) -> None:
        status.started, status.attempts = self._starts.get(job, (None, 0))
        hosts = self._schedulers.hosts
        for scheduler in filter(None, (hosts[name].scheduler for name in replicas)):
            server = scheduler.job_server
            if job in server.masters or job in server.finished:
                progress = (server.finished.get(job) or server.unfinished[job]).progress
                status.state, status.succeeded = progress.state, progress.succeeded
                status.reason = progress.reason or progress.failure
                if progress.is_final:
                    status.finished = self._clock.now
                    del self._unfinished[job]
                    return


def add_remote_file(schedulers: SchedulerDriver, path: str, length: int) -> TaskInput:
    """Creates a file in remote storage, and returns it as a task's input."""
    file = schedulers.storage.remote_files.setdefault(path, SimFile(length))
    return TaskInput(path, file.length, str(file.generation))


def add_node_file(
    schedulers: SchedulerDriver, path: str, length: int, homes: tuple[str, ...]
) -> TaskInput:
    """Creates a file on some nodes and registers it there, and returns it as a task's input."""
    for name in homes:
        agent = schedulers.hosts[name].agent
        schedulers.storage.by_host[name].files[path] = SimFile(length)
        blocks = (*agent.inventory.blocks, LocalBlock(path, 0, length, REPLICATED))
        agent.inventory = replace(agent.inventory, blocks=blocks)
        schedulers.members.deliver(agent, InventoryChanged(blocks))
    return TaskInput(path, length, homes=homes, is_registered=True)
