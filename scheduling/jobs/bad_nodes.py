"""Tells a bad node from a bad task, so that a node which fails what others run can't eat a job.

A node that fails tasks quickly is always free, and would be given most of them. So after a *streak*
of failures, a node is *suspect*: it gets no more tasks, and its further failures are withheld until
the other nodes give a verdict.

    other nodes                                the withheld failures
    run tasks well                             are excused, and the node is avoided for a while
    fail too, or can't be had                  count, as do all failures until a task succeeds
    run nothing yet                            wait for the result of a task that is sent to one

A task that succeeds on the node, or an excused one that fails elsewhere too, shortens the streak.
The root compares jobs (`allocator/bad_nodes.py`). So it is told the verdicts, and it judges a job's
first failures on a node, which are too few for a streak.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs.journal import describe_outcome
from rackbank.scheduling.leases.client import OwnedLease
from rackbank.scheduling.leases.messages import FailureVerdict, JudgeFailure, NodeResult
from rackbank.scheduling.leases.task_queue import TaskEnded
from rackbank.scheduling.rpc import ROOT_TIMEOUT_HEARTBEATS, Call, SchedulerRpc, Wait

STREAK_MIN = 3
CHANCE_MAX = 0.001
"""A streak must be this unlikely, at the rate at which tasks fail on the other nodes."""
OUTLAST_TIMES, OUTLAST_HEARTBEATS = 3, 10
"""A running task counts as running well once it has lasted so much longer than the failures."""
AVOID_HEARTBEATS = 60
"""A bad node is tried again after this long. The time doubles whenever it is still bad."""
FAILING_NODES_MAX = 4
"""Once more nodes than this fail, and they are the majority, the job is at fault."""
_EVIDENCE = ("exited", "signalled", "timed_out", "not_started")
"""The outcomes that a node may have caused. A memory limit, say, is the same on every node."""
_RUNS_ANOTHER = re.compile(rb"(ba|da|z)?sh|env|python[0-9.]*|perl|ruby|Rscript|julia|node|java")

Attempt = tuple[OwnedLease, TaskEnded]


def program_of(argv: Sequence[bytes]) -> int:
    """A hash of a command's program, and if that is an interpreter, of its script's first word."""
    words = [each.split(maxsplit=1)[0] for each in argv[:8] if each.strip() and each[:1] != b"-"]
    is_interpreted = words and _RUNS_ANOTHER.fullmatch(words[0].rpartition(b"/")[2])
    return 1 + zlib.crc32(b" ".join(words[: 2 if is_interpreted else 1]))


def outlast_s(clock: SchedulerClock, failure_s: float) -> float:
    """How long a task must have lasted to count as running well, given how long failures took."""
    return max(OUTLAST_TIMES * failure_s, OUTLAST_HEARTBEATS * clock.heartbeat_s)


@dataclass(slots=True, eq=False)
class _NodeRecord:
    """How a job's tasks have fared on one node."""

    succeeded: int = 0
    failed: int = 0
    """The failures that a success has followed, and that were therefore the tasks' own."""
    streak: int = 0
    streak_began_at: float = 0.0
    longest_s: float = 0.0
    """The longest that a failure of the streak took."""
    is_failing: bool = False
    withheld: list[Attempt] = field(default_factory=list)
    avoided_until: float = -math.inf
    times_avoided: int = 0


@dataclass(eq=False)
class BadNodeDetector:
    """Judges the nodes of one job. Each failure that it withholds comes from `take_settled`."""

    _clock: SchedulerClock
    _member: MemberView
    _rpc: SchedulerRpc
    _on_verdict: Callable[[], None] | None
    """Called when the root has judged a failure. With None, the root isn't asked."""

    def __post_init__(self) -> None:
        self.results: list[NodeResult] = []
        """What the root has yet to be told."""
        self.with_root: dict[int, Attempt] = {}
        """The failures that the root is judging, by attempt."""
        self._settled: list[Attempt] = []
        self._nodes: dict[str, _NodeRecord] = {}
        self._suspects: dict[str, _NodeRecord] = {}
        self._excused_from: dict[int, str] = {}
        self._succeeded = self._failed = 0
        self._streak_min = STREAK_MIN
        self._is_job_at_fault = False
        self.trial: tuple[int, ...] = ()
        """A withheld task that could run again, if a verdict needs a task on another node."""

    @property
    def avoided(self) -> tuple[str, ...]:
        now, suspects = self._clock.now, self._suspects.items()
        return tuple(name for name, n in suspects if n.withheld or now < n.avoided_until)

    def is_good(self, name: str) -> bool:
        """Whether a node has run one of the job's tasks well, and isn't suspect."""
        node = self._nodes.get(name)
        return bool(node and node.succeeded) and name not in self._suspects

    def withholds(self, owned: OwnedLease, ended: TaskEnded, *, has_failed_before: bool) -> bool:
        """Records an attempt's end, and returns whether it is a failure that awaits a verdict."""
        if ended.outcome not in _EVIDENCE:
            return False
        name, began_at = owned.lease.node, self._clock.now - ended.seconds
        node = self._nodes.get(name) or self._nodes.setdefault(name, _NodeRecord())
        excused_from = self._excused_from.pop(ended.task, None)
        if ended.succeeded:
            if not node.succeeded or name in self._suspects:
                self.results.append((name, "succeeded"))
            self._on_success(name, node, began_at)
            return False
        node.is_failing = True
        if excused_from:
            self.results.append((name, "failed"))
        if self._is_job_at_fault:
            return False
        if excused_from in self._suspects and node.succeeded and name not in self._suspects:
            self._streak_min += self._shorten_streak(excused_from)
        if name in self._suspects or not has_failed_before:
            if not node.streak:
                node.streak_began_at, node.longest_s = began_at, 0.0
            node.streak, node.longest_s = node.streak + 1, max(node.longest_s, ended.seconds)
        if node.streak >= self._streak_max(node):
            self._suspects[name] = node
        if name in self._suspects:
            node.withheld.append((owned, ended))
        elif (on_verdict := self._on_verdict) and not (has_failed_before or node.succeeded):
            self.with_root[ended.attempt] = owned, ended
            self._rpc.start(self._ask_root(owned, ended), lambda _: on_verdict())
        return name in self._suspects or ended.attempt in self.with_root

    def review(self, running: Iterable[tuple[str, float]]) -> None:
        """Gives the verdicts that are due. `running` has each running task's node and start."""
        self.trial = ()
        if not (undecided := [name for name, node in self._suspects.items() if node.withheld]):
            return
        oldest: dict[str, float] = {}
        for name, began_at in running:
            if name not in self._suspects or self._is_evidence(self._suspects[name], began_at):
                oldest[name] = min(began_at, oldest.get(name, began_at))
        for name in undecided:
            if name in self._suspects:
                self._judge(name, self._suspects[name], oldest)

    def take_settled(self, *, is_ending: bool) -> list[Attempt]:
        """The failures that have their verdict. In a job that is ending, all count."""
        if is_ending and (self._suspects or self.with_root):
            self.blame_job()
        settled, self._settled = self._settled, []
        return settled

    def stop(self) -> None:
        """Also breaks the reference cycle with the master, so that its memory is freed at once."""
        self._on_verdict, self.with_root = None, {}

    def release_trial(self) -> None:
        """Excuses one failure, for a lease on another node that has no other task to run."""
        for name, node in self._suspects.items():
            if node.withheld and node.withheld[-1][1].task in self.trial:
                self.trial, node.avoided_until = (), self._clock.after(AVOID_HEARTBEATS)
                self._excuse(name, *node.withheld.pop())

    def give_up(self) -> None:
        """Counts every withheld failure, and avoids no node, since no other is to be had."""
        self._streak_min *= 2 if self._suspects else 1
        self.blame_job()

    def blame_job(self) -> None:
        self._is_job_at_fault, self.trial = True, ()
        self._settled += self.with_root.values()
        self.with_root = {}
        for name in list(self._suspects):
            self._clear(name)
        for node in self._nodes.values():
            self._end_streak(node)

    def _ask_root(self, owned: OwnedLease, ended: TaskEnded) -> Coroutine[None]:
        """The failure counts if no root answers, or if the root is of release 0.5."""
        clock, name, verdict = self._clock, owned.lease.node, "pending"
        question = JudgeFailure(owned.lease.owner, ended.attempt, name, ended.seconds)
        deadline = clock.after(ROOT_TIMEOUT_HEARTBEATS)
        while verdict == "pending" and ended.attempt in self.with_root and clock.now < deadline:
            reply = yield Call(self._member.root, question, 1.0)
            if isinstance(reply, FailureVerdict):
                verdict, deadline = reply.verdict, clock.after(ROOT_TIMEOUT_HEARTBEATS)
            elif isinstance(reply, ErrorReply):
                break
            if reply and verdict == "pending":
                yield Wait(0.5)
        if self.with_root.pop(ended.attempt, None) is None:
            return
        if verdict == "excused":
            node = self._suspects[name] = self._nodes[name]
            node.avoided_until = max(node.avoided_until, clock.after(AVOID_HEARTBEATS))
            self._excuse(name, owned, ended)
        else:
            self._settled.append((owned, ended))

    def _on_success(self, name: str, node: _NodeRecord, began_at: float) -> None:
        if name not in self._suspects:
            self._end_streak(node)
        elif self._is_evidence(node, began_at):
            self._shorten_streak(name)
        node.succeeded, self._succeeded = node.succeeded + 1, self._succeeded + 1
        node.is_failing = self._is_job_at_fault = False

    def _is_evidence(self, node: _NodeRecord, began_at: float) -> bool:
        """A task that began before a node went bad says nothing about the node as it is now."""
        return not node.succeeded or began_at >= node.streak_began_at

    def _streak_max(self, node: _NodeRecord) -> float:
        failed, succeeded = self._failed - node.failed, self._succeeded - node.succeeded
        rate = failed / (failed + succeeded + 1)
        return max(self._streak_min, math.log(CHANCE_MAX, rate) if rate else 0)

    def _judge(self, name: str, node: _NodeRecord, oldest: dict[str, float]) -> None:
        clock = self._clock
        enough_s = outlast_s(clock, node.longest_s)
        ages = {each: clock.now - began_at for each, began_at in oldest.items()}
        if ages.pop(name, math.inf) < enough_s:
            return  # The node's other tasks may yet succeed.
        others = {each: record for each, record in self._nodes.items() if each != name}
        is_any_well = any(age >= enough_s for age in ages.values()) or any(
            not (record.is_failing or each in self._suspects) for each, record in others.items()
        )
        failing = sum(each in self._suspects or each not in ages for each in others)
        unknown = len(ages.keys() - self._suspects.keys())
        if is_any_well:
            if clock.now >= node.avoided_until:
                node.avoided_until = clock.after(AVOID_HEARTBEATS * 2**node.times_avoided)
                node.times_avoided += 1
                self.results.append((name, "bad"))
            while node.withheld:
                self._excuse(name, *node.withheld.pop(0))
        elif (failing and not ages) or failing > max(unknown, FAILING_NODES_MAX):
            self.blame_job()
        elif not ages:
            self.trial = (node.withheld[-1][1].task,)

    def _excuse(self, name: str, owned: OwnedLease, ended: TaskEnded) -> None:
        """An attempt that is lost with its node uses up no retry."""
        self._excused_from[ended.task] = name
        detail = f"it {describe_outcome(ended)[:400]}, on a node that keeps failing tasks"
        self._settled.append((owned, ended._replace(outcome="lost", detail=detail)))

    def _shorten_streak(self, name: str) -> bool:
        """Returns whether that clears the node."""
        node = self._suspects[name]
        node.streak, node.failed, self._failed = node.streak - 1, node.failed + 1, self._failed + 1
        if is_cleared := node.streak < self._streak_max(node):
            self._clear(name)
        return is_cleared

    def _clear(self, name: str) -> None:
        node = self._suspects.pop(name)
        self._end_streak(node)
        self._settled += node.withheld
        node.withheld, node.avoided_until = [], -math.inf

    def _end_streak(self, node: _NodeRecord) -> None:
        node.failed, self._failed = node.failed + node.streak, self._failed + node.streak
        node.streak = 0
