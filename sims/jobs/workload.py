"""A scenario's jobs: it submits them, makes load of their tasks, and notes how each fares.

Made-up files for jobs to read: in the archive, or registered on nodes as HDFS would put them.
"""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from rackbank.common.rpc import Problem
from rackbank.common.serialization import as_dict
from rackbank.common.sizes import parse_size
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.policy.file import shares_as_toml
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.leases.messages import CreateLease, ResourceRequest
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
from rackbank.topology.blocks.index import REPLICATED
from rackbank.topology.blocks.inventory import LocalBlock


@dataclass(slots=True)
class SimJobStatus:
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
    """They are on, and open to the simulated user, whatever the policy says."""
    table = scenario.file.jobs
    rules = as_dict(scenario.policy.jobs) | (table.model_dump(exclude_unset=True) if table else {})
    rules |= {"enabled": True, "users": None, "groups": None}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in rules.items() if value is not None]
    return f"{shares_as_toml(scenario.policy)}[jobs]\n{''.join(lines)}"


class ReplicaPlacer:
    """One copy anywhere, the second in another rack, and the rest beside that if they fit."""

    def __init__(self, schedulers: SchedulerDriver, rng: random.Random) -> None:
        hosts = [post.agent.host for post in schedulers.hosts.values()]
        self._racks = {host.name: host.location for host in hosts if not host.manager_only}
        self._names, self._rng = list(self._racks), rng

    def homes(self, copies: int) -> tuple[str, ...]:
        racks, homes = self._racks, [self._rng.choice(self._names)]
        while len(homes) < min(copies, len(racks)):
            others = [name for name in self._names if name not in homes]
            beside = [n for n in others if (racks[n] == racks[homes[-1]]) == (len(homes) > 1)]
            homes.append(self._rng.choice(beside or others))
        return tuple(homes)


class JobWorkload:
    def __init__(
        self,
        world: World,
        members: MemberDriver,
        scenario: Scenario,
        change_load: Callable[[list[DemandChange]], None],
    ) -> None:
        self._clock, self._sites, self._change_load = world.clock, scenario.hosts, change_load
        self._step_s = scenario.file.period / STEPS_PER_PERIOD
        stated, submissions = scenario.file.storage, scenario.file.submit
        rates = (bits / 8 for bits in (stated.disk, stated.port, stated.uplink, stated.archive))
        hardware = StorageHardware._make([*rates, parse_size(stated.cache)])
        self._schedulers = SchedulerDriver(world, members, script=self._on_start, hardware=hardware)
        scatter = ReplicaPlacer(self._schedulers, world.rng("data"))
        self._inputs: dict[str | None, tuple[TaskInput, ...]] = {
            name: tuple(self._make_files(number, table, scatter))
            for number, (name, table) in enumerate(scenario.file.data.items())
        }
        self.statuses = [
            SimJobStatus(
                each.service_class,
                each.tasks * (len(self._inputs.get(each.input, ())) or 1),
                each.at,
            )
            for each in submissions
        ]
        self._unfinished: dict[str, tuple[SimJobStatus, list[str]]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        """For each job, when its first attempt began, and how many have."""
        self._load: Counter[tuple[str, str]] = Counter()
        for submission, fate in zip(submissions, self.statuses, strict=True):
            self._clock.at(submission.at, self._submit, submission, fate)
        self._clock.at(0.0, self._look)

    def _make_files(
        self, number: int, table: DataTable, scatter: ReplicaPlacer
    ) -> Iterator[TaskInput]:
        length = parse_size(table.size)
        for path in (f"/data/{number}/{file}" for file in range(table.files)):
            if table.copies:
                yield add_node_file(self._schedulers, path, length, scatter.homes(table.copies))
            else:
                yield add_remote_file(self._schedulers, path, length)

    def _submit(self, table: SubmitTable, fate: SimJobStatus) -> None:
        size = Resources(millicores_of(table.cpus or 0), parse_size(table.memory or "0"))
        need = ResourceRequest(table.service_class, size, together=table.together)
        command = TaskCommand(
            (b"task", b"%r" % table.seconds), {}, b"/", is_watched=table.speculate
        )
        plan = JobSpec("task", need, command, fate.tasks, inputs=self._inputs.get(table.input, ()))
        if name := next((n for n, post in self._schedulers.hosts.items() if post.is_up), None):
            fate.reason = "the member that it was submitted to hasn't answered"
            self._schedulers.ask(name, SubmitJob(plan), partial(self._on_answer, fate))
        else:
            self._on_answer(fate, Problem("no member was running"))

    def _on_answer(self, fate: SimJobStatus, reply: LocalReply | Problem) -> None:
        if isinstance(reply, Problem):
            fate.state, fate.reason = "refused", reply.text
        else:
            holders = reply.data["holders"]
            assert isinstance(holders, list)
            self._unfinished[str(reply.data["id"])] = fate, holders

    def _on_start(self, booking: CreateLease, task: int, command: TaskCommand) -> TaskBehaviour:
        first_at, count = self._starts.get(booking.lease.owner, (self._clock.now, 0))
        self._starts[booking.lease.owner] = first_at, count + 1
        seconds = run_for_last_argument(booking, task, command).seconds
        return TaskBehaviour(seconds * self._sites[booking.lease.node].slowdown)

    def _look(self) -> None:
        now, load = self._clock.now, Counter[tuple[str, str]]()
        for name, post in self._schedulers.hosts.items():
            for lease in (r.booking.lease for r in post.runners.values() if r.queue.running):
                load[name, lease.service_class] += lease.size.millicores
        changes = [
            DemandChange(now, key[1], [key[0]], (load[key] - self._load[key]) / 1000)
            for key in sorted({*load, *self._load})
            if load[key] != self._load[key]
        ]
        self._load = load
        if changes:
            self._change_load(changes)
        for job, (fate, holders) in list(self._unfinished.items()):
            self._update(job, fate, holders)
        self._clock.at(now + self._step_s, self._look)

    def _update(self, job: str, fate: SimJobStatus, holders: list[str]) -> None:
        fate.started, fate.attempts = self._starts.get(job, (None, 0))
        for scheduler in filter(None, (self._schedulers.hosts[name].scheduler for name in holders)):
            holder = scheduler.job_server
            if job in holder.masters or job in holder.finished:
                progress = (holder.finished.get(job) or holder.unfinished[job]).progress
                fate.state, fate.succeeded = progress.state, progress.succeeded
                fate.reason = progress.reason or progress.failure
                if progress.is_final:
                    fate.finished = self._clock.now
                    del self._unfinished[job]
                    return


def add_remote_file(schedulers: SchedulerDriver, path: str, length: int) -> TaskInput:
    file = schedulers.storage.remote_files.setdefault(path, SimFile(length))
    return TaskInput(path, file.length, str(file.generation))


def add_node_file(
    schedulers: SchedulerDriver, path: str, length: int, homes: tuple[str, ...]
) -> TaskInput:
    for name in homes:
        agent = schedulers.hosts[name].agent
        schedulers.storage.by_host[name].files[path] = SimFile(length)
        blocks = (*agent.inventory.blocks, LocalBlock(path, 0, length, REPLICATED))
        agent.inventory = replace(agent.inventory, blocks=blocks)
        schedulers.members.deliver(agent, InventoryChanged(blocks))
    return TaskInput(path, length, homes=homes, is_registered=True)
