"""A scenario's jobs: it submits them, makes load of their tasks, and notes how each fares."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from rackbank.banking.policy.file import shares_as_toml
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.node.task_queue import Command
from rackbank.scheduling.resources import Size, millicores_of
from rackbank.scheduling.staging.inputs import Input
from rackbank.scheduling.wire.jobs import Plan
from rackbank.scheduling.wire.leases import Book, Need
from rackbank.scheduling.wire.local import Submit
from rackbank.sims.cluster.world import World
from rackbank.sims.jobs.datasets import Scatter, in_archive, on_nodes
from rackbank.sims.jobs.driver import Schedulers
from rackbank.sims.jobs.runner import Conduct, as_written
from rackbank.sims.jobs.storage import Hardware
from rackbank.sims.members.driver import Members
from rackbank.sims.scenario.reading import STEPS_PER_PERIOD, Scenario
from rackbank.sims.scenario.tables import DataSet, Submission
from rackbank.sims.scenario.workloads import Change
from rackbank.topology.text.sizes import parse_size


@dataclass(slots=True)
class Fate:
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


class Workload:
    def __init__(
        self,
        world: World,
        members: Members,
        scenario: Scenario,
        change_load: Callable[[list[Change]], None],
    ) -> None:
        self._clock, self._sites, self._change_load = world.clock, scenario.sites, change_load
        self._step_s = scenario.file.period / STEPS_PER_PERIOD
        stated, submissions = scenario.file.storage, scenario.file.submit
        rates = (bits / 8 for bits in (stated.disk, stated.port, stated.uplink, stated.archive))
        hardware = Hardware._make([*rates, parse_size(stated.cache)])
        self._schedulers = Schedulers(world, members, script=self._on_start, hardware=hardware)
        scatter = Scatter(self._schedulers, world.rng("data"))
        self._inputs: dict[str | None, tuple[Input, ...]] = {
            name: tuple(self._make_files(number, table, scatter))
            for number, (name, table) in enumerate(scenario.file.data.items())
        }
        self.fates = [
            Fate(
                each.service_class,
                each.tasks * (len(self._inputs.get(each.input, ())) or 1),
                each.at,
            )
            for each in submissions
        ]
        self._unfinished: dict[str, tuple[Fate, list[str]]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        """For each job, when its first attempt began, and how many have."""
        self._load: Counter[tuple[str, str]] = Counter()
        for submission, fate in zip(submissions, self.fates, strict=True):
            self._clock.at(submission.at, self._submit, submission, fate)
        self._clock.at(0.0, self._look)

    def _make_files(self, number: int, table: DataSet, scatter: Scatter) -> Iterator[Input]:
        length = parse_size(table.size)
        for path in (f"/data/{number}/{file}" for file in range(table.files)):
            if table.copies:
                yield on_nodes(self._schedulers, path, length, scatter.homes(table.copies))
            else:
                yield in_archive(self._schedulers, path, length)

    def _submit(self, table: Submission, fate: Fate) -> None:
        size = Size(millicores_of(table.cpus or 0), parse_size(table.memory or "0"))
        need = Need(table.service_class, size, together=table.together)
        command = Command((b"task", b"%r" % table.seconds), {}, b"/", is_watched=table.speculate)
        plan = Plan("task", need, command, fate.tasks, inputs=self._inputs.get(table.input, ()))
        if name := next((n for n, post in self._schedulers.posts.items() if post.is_up), None):
            fate.reason = "the member that it was submitted to hasn't answered"
            self._schedulers.ask(name, Submit(plan), partial(self._on_answer, fate))
        else:
            self._on_answer(fate, Problem("no member was running"))

    def _on_answer(self, fate: Fate, reply: Result | Problem) -> None:
        if isinstance(reply, Problem):
            fate.state, fate.reason = "refused", reply.text
        else:
            holders = reply.data["holders"]
            assert isinstance(holders, list)
            self._unfinished[str(reply.data["id"])] = fate, holders

    def _on_start(self, booking: Book, task: int, command: Command) -> Conduct:
        first_at, count = self._starts.get(booking.lease.owner, (self._clock.now, 0))
        self._starts[booking.lease.owner] = first_at, count + 1
        seconds = as_written(booking, task, command).seconds
        return Conduct(seconds * self._sites[booking.lease.node].slowdown)

    def _look(self) -> None:
        now, load = self._clock.now, Counter[tuple[str, str]]()
        for name, post in self._schedulers.posts.items():
            for lease in (r.booking.lease for r in post.runners.values() if r.queue.running):
                load[name, lease.service_class] += lease.size.millicores
        changes = [
            Change(now, key[1], [key[0]], (load[key] - self._load[key]) / 1000)
            for key in sorted({*load, *self._load})
            if load[key] != self._load[key]
        ]
        self._load = load
        if changes:
            self._change_load(changes)
        for job, (fate, holders) in list(self._unfinished.items()):
            self._update(job, fate, holders)
        self._clock.at(now + self._step_s, self._look)

    def _update(self, job: str, fate: Fate, holders: list[str]) -> None:
        fate.started, fate.attempts = self._starts.get(job, (None, 0))
        for scheduler in filter(None, (self._schedulers.posts[name].scheduler for name in holders)):
            holder = scheduler.holder
            if job in holder.masters or job in holder.finished:
                progress = (holder.finished.get(job) or holder.unfinished[job]).progress
                fate.state, fate.succeeded = progress.state, progress.succeeded
                fate.reason = progress.reason or progress.failure
                if progress.is_final:
                    fate.finished = self._clock.now
                    del self._unfinished[job]
                    return
