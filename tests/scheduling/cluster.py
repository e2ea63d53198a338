"""A simulated cluster with jobs on, and the checks that must hold after every step."""

from collections import Counter
from dataclasses import dataclass

from rackbank.common.rpc import ErrorReply
from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.leases.messages import ResourceRequest
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.resources import Resources
from rackbank.scheduling.scheduler import DEFAULT_STRATEGIES
from rackbank.sims.jobs.runner import TaskBehaviour
from rackbank.sims.jobs.schedulers import USER, SchedulerDriver, default_node_spec
from rackbank.sims.jobs.storage import DEFAULT_HARDWARE
from rackbank.sims.jobs.workload import add_node_file, add_remote_file
from tests.simulated import PERIOD, POLICY, Simulated

M, G = 1 << 20, 1 << 30
JOBS_ON = "[jobs]\nenabled = true\n"


class Refused(Exception):
    """The member answered a request with an error."""

    pass


@dataclass(frozen=True)
class Start:
    """One start of a task."""

    at: float
    owner: str
    task: int
    node: str


def need(service_class="a", cpus=1, memory=G, **fields):
    """A request for leases of one size."""
    return ResourceRequest(service_class, Resources(round(1000 * cpus), memory), **fields)


def command(seconds, time_limit_s=None):
    return TaskCommand((b"sleep", str(seconds).encode()), {}, b"/", time_limit_s)


class JobCluster(Simulated):
    """A simulated cluster whose tasks sleep for the seconds in their last argument."""

    def __init__(
        self,
        layout,
        policy=POLICY,
        *,
        jobs="",
        supply=default_node_spec,
        hardware=DEFAULT_HARDWARE,
        methods=DEFAULT_STRATEGIES,
        **options,
    ):
        super().__init__(layout, f"{policy}\n{JOBS_ON}{jobs}", **{"encrypted": False} | options)
        self.starts, self.via = [], None
        self.seconds_of = lambda command: float(command.argv[-1])
        self.code_of = lambda start: 0
        self.schedulers = SchedulerDriver(
            self.world, self.members, supply, self._script, hardware, methods
        )
        self.storage = self.schedulers.storage
        self.reads, self.slowdown, self.reports = [], {}, True
        self.schedulers.on_read = lambda create, task, generation: self.reads.append(
            (Start(self.now, create.lease.owner, task, create.lease.node), generation)
        )
        self.schedulers.after_step = self._check
        self.scheduler_hosts = self.schedulers.hosts
        self.sleep(4)

    def _script(self, create, task, command):
        self.starts.append(start := Start(self.now, create.lease.owner, task, create.lease.node))
        seconds = self.seconds_of(command) * self.slowdown.get(start.node, 1)
        return TaskBehaviour(seconds, self.code_of(start), b"%d\n" % task, self.reports)

    def _check(self, host):
        millicores, memory = host.scheduler.lease_table.spec.capacity
        for runner in host.runners.values():
            size = runner.create.lease.size
            millicores, memory = millicores - size.millicores, memory - size.memory
        assert min(millicores, memory) >= 0, "a node is overbooked"
        cache = host.scheduler.stager.cache
        cached = sum([copy.length for copy in cache.files.values()]) if cache.files else 0
        assert cached <= cache.used_bytes <= cache.size

    def sleep(self, seconds):
        self.run(seconds / PERIOD)

    def seconds_until(self, condition, limit=120):
        return PERIOD * self.periods_until(condition, limit / PERIOD)

    def request(self, request, via=None, user=USER):
        replies = []
        self.schedulers.request(
            via or self.via or self.running()[-1], request, replies.append, user
        )
        self.seconds_until(lambda: replies)
        if isinstance(replies[0], ErrorReply):
            raise Refused(replies[0].text)
        return replies[0].data

    def submit(
        self,
        wanted,
        tasks=1,
        seconds=1000,
        *,
        user=USER,
        time_limit_s=None,
        speculate=False,
        **fields,
    ):
        task = command(seconds, time_limit_s)._replace(is_watched=speculate)
        spec = JobSpec("sleep", wanted, task, tasks * len(fields.get("inputs", "1")), **fields)
        return self.request(local_requests.SubmitJob(spec), user=user)["id"]

    def archived(self, count, length=100 * M, folder="/archive"):
        return tuple(
            add_remote_file(self.schedulers, f"{folder}/{n}", length) for n in range(count)
        )

    def registered(self, homes, length=100 * M, folder="/data"):
        """Registers one file for each of `homes`, which are node names separated by spaces."""
        return tuple(
            add_node_file(self.schedulers, f"{folder}/{n}", length, tuple(each.split()))
            for n, each in enumerate(homes)
        )

    def cached_on(self, task_input):
        hosts = self.storage.by_host.items()
        return [
            n
            for n, host in hosts
            if any(c.copy.path == task_input.source for c in host.cache.values())
        ]

    def job(self, job):
        while "job" not in (reply := self.request(local_requests.FollowJob(job))):
            self.sleep(1)
        return reply["job"]

    def finish(self, job, limit=300):
        deadline = self.now + limit
        while (found := self.job(job))["state"] in ("waiting", "running"):
            assert found["succeeded"] <= found["tasks"], f"a task of {job} has several results"
            assert self.now < deadline, found
            self.sleep(0.25)
        return found

    def items(self, job, user=USER):
        """What the job's journal holds, as a user would read it."""
        offset, items = 0, []
        while True:
            reply = self.request(local_requests.FollowJob(job, offset), user=user)
            entries = (entry for _, entry in journal.entries(reply["data"]))
            items += [
                i
                for each in entries
                if isinstance(each, journal.UpdatesReceived)
                for i in each.items
            ]
            if (offset := offset + len(reply["data"])) >= reply["committed"]:
                return items

    def leases(self, owner=None):
        granted = (
            r.create.lease for host in self.scheduler_hosts.values() for r in host.runners.values()
        )
        return [lease for lease in granted if owner in (None, lease.owner)]

    def by_class(self):
        return Counter(lease.service_class for lease in self.leases())

    def nodes_of(self, owner):
        return sorted(lease.node for lease in self.leases(owner))

    def times_started(self, job):
        return Counter(start.task for start in self.starts if start.owner == job)


class Program:
    """A user's own master or framework, which polls by itself until it is told to hang."""

    def __init__(self, cluster, wanted, count, *, via=None, lifetime_s=30, is_framework=False):
        self._cluster, self._via = cluster, via or cluster.running()[-1]
        self.token = f"{cluster.world.rng(str(cluster.now)).getrandbits(64):016x}"
        self.owner = f"{USER.uid}-{self.token}"
        self.notices, self.state, self.hangs = [], {"offers": []}, False
        cluster.request(
            local_requests.OpenSession(self.token, 1, wanted, count, lifetime_s, is_framework),
            self._via,
        )
        self._poll()

    def _poll(self):
        poll = local_requests.PollSession(self.token, len(self.notices))
        self._cluster.schedulers.request(self._via, poll, self._on_reply)

    def _on_reply(self, reply):
        if not self.hangs and "unknown" not in reply.data:
            self.state = reply.data
            self.notices += reply.data["notices"]
            self._poll()

    def update(self, **fields):
        self._cluster.request(local_requests.UpdateSession(self.token, **fields), self._via)

    def noticed(self, kind):
        return [notice for notice in self.notices if notice["kind"] == kind]

    def offered(self):
        return sorted(offer["node"] for offer in self.state["offers"])
