"""A scenario's jobs: it submits them, makes load of their tasks, and notes how each fares."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from rackbank.banking.policy.file import shares_as_toml
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Problem
from rackbank.scheduling.node.shift import Command
from rackbank.scheduling.resources import Size, millicores_of
from rackbank.scheduling.wire.jobs import Plan
from rackbank.scheduling.wire.leases import Book, Need
from rackbank.scheduling.wire.local import Submit
from rackbank.sims.cluster.world import World
from rackbank.sims.jobs.driver import Schedulers
from rackbank.sims.jobs.runner import Conduct, as_written
from rackbank.sims.members.driver import Members
from rackbank.sims.scenario.tables import Submission
from rackbank.sims.scenario.workloads import Change
from rackbank.topology.sizes import parse_size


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
        fields = {k: round(v, 6) if isinstance(v, float) else v for k, v in asdict(self).items()}
        return {"class": fields.pop("service_class"), **fields}


def policy_with_jobs(policy: Policy) -> str:
    """They are on, and open to the simulated user, whatever the policy says."""
    rules = policy.jobs
    return (
        f"{shares_as_toml(policy)}[jobs]\nenabled = true\n"
        f"grace = {rules.grace!r}\nlost_after = {rules.lost_after!r}\n"
    )


class Workload:
    def __init__(
        self,
        world: World,
        members: Members,
        submissions: Sequence[Submission],
        step_s: float,
        change_load: Callable[[list[Change]], None],
    ) -> None:
        self._clock, self._step_s, self._change_load = world.clock, step_s, change_load
        self._schedulers = Schedulers(world, members, script=self._on_start)
        self.fates = [Fate(each.service_class, each.tasks, each.at) for each in submissions]
        self._unfinished: dict[str, tuple[Fate, list[str]]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        """For each job, when its first attempt began, and how many have."""
        self._load: Counter[tuple[str, str]] = Counter()
        for submission, fate in zip(submissions, self.fates, strict=True):
            self._clock.at(submission.at, self._submit, submission, fate)
        self._clock.at(0.0, self._look)

    def _submit(self, table: Submission, fate: Fate) -> None:
        size = Size(millicores_of(table.cpus or 0), parse_size(table.memory or "0"))
        need = Need(table.service_class, size, together=table.together)
        plan = Plan("task", need, Command((b"task", b"%r" % table.seconds), {}, b"/"), table.tasks)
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
        return as_written(booking, task, command)

    def _look(self) -> None:
        now, load = self._clock.now, Counter[tuple[str, str]]()
        for name, post in self._schedulers.posts.items():
            for lease in (r.booking.lease for r in post.runners.values() if r.shift.running):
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
