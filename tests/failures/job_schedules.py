"""The seeded schedules of faults, with jobs running through them.

    python -m tests.failures.job_schedules 10000          # that many, on every core
    python -m tests.failures.job_schedules 1 --first 42   # replays one, and tells its story

No node is ever overbooked. Once the faults stop, every job whose id was given must finish, with one
counted result for each task, and with every result that a user had already been shown. Some jobs
have inputs, outputs or speculation. Every counted output is written, and no cache keeps a pin.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobSpec
from tests.failures.schedules import Schedule, main
from tests.scheduling.cluster import JOBS_ON, G, JobCluster, command, need

FINISHING_S = 600


class JobSchedule(Schedule):
    slow_rate = None
    wipes_max = 1
    """A job's results are on two disks."""
    policy_end = JOBS_ON + "grace = 1\n"

    def build(self, layout, **options):
        self.jobs, self.cancelled, self.shown = {}, set(), {}
        placement = self._rng.choice(["Q", "QF", "QP", "QFP", "greedy"])
        self.policy_end += f'placement = "{placement}"\n'
        cluster = JobCluster(layout, cpus=2, jobs=f'placement = "{placement}"', **options)
        rng = cluster.world.rng("failing tasks")
        cluster.code_of = lambda start: int(rng.random() < 0.03)
        cluster.slowdown = {rng.choice(sorted(cluster.hosts)): 4}
        return cluster

    def faults(self):
        jobs = [self.submit] * 5 + [self.kill_master] * 3 + [self.crash, self.watch] * 2
        data = [self.stall, self.corrupt]
        return [*super().faults(), *jobs, *data, self.cancel, self.linger, self.linger]

    def run(self):
        for _ in range(2):
            self.submit(self._victim())
        super().run()

    def submit(self, name):
        rng = self._rng
        together = rng.random() < 0.2
        wanted = need(
            rng.choice("abc"), rng.choice([0.5, 1, 2]), rng.choice([G, 3 * G]), together=together
        )
        tasks, seconds = (
            (3, 6) if together else rng.choice([(1, 20), (30, 3), (60, 1), (400, 0.05)])
        )
        spec = JobSpec("sleep", wanted, command(seconds), tasks, retries=rng.choice([0, 2]))
        if not together and tasks < 100 and rng.random() < 0.6:
            spec = self._with_data(spec)

        def answered(reply):
            if isinstance(reply, LocalReply):
                self.jobs[reply.data["id"]] = spec, reply.data["holders"]
                self._tell(
                    f"{self.cluster.now:6.2f} s    {reply.data['id']} at {reply.data['holders']}"
                )

        self.cluster.schedulers.request(name, local_requests.SubmitJob(spec), answered)
        return f"{tasks} tasks of {seconds} s through {name}: {wanted}"

    def _with_data(self, spec):
        rng, cluster = self._rng, self.cluster
        count, folder = rng.choice([1, min(10, spec.tasks)]), f"/{rng.getrandbits(32)}"
        homes = [" ".join(rng.sample(sorted(cluster.hosts), 2)) for _ in range(count)]
        inputs = rng.choice([(), cluster.archived(count), cluster.registered(homes, folder=folder)])
        task = spec.command._replace(is_watched=rng.random() < 0.5)
        return replace(
            spec, command=task, inputs=inputs, output=rng.choice([None, f"/out{folder}"])
        )

    def stall(self, _):
        self.cluster.storage.stalls_until = self.cluster.now + self._rng.uniform(1, 20)
        return "remote storage"

    def corrupt(self, name):
        for cached in self.cluster.storage.by_host[name].cache.values():
            cached.is_corrupt = True
        return f"the cache of {name}"

    def kill_master(self, name):
        posts = self.cluster.scheduler_hosts.items()
        masters = [each for each, post in posts if post.is_up and post.scheduler.job_server.masters]
        return self._rng.choice([self.kill, self.crash, self.pause])(
            self._rng.choice(masters or [name])
        )

    def crash(self, name):
        self.cluster.schedulers.crash(name)
        return f"{name} with its tasks"

    def linger(self, _):
        """Long enough for leases to be given up, and for masters to be replaced."""
        self.cluster.sleep(self._rng.uniform(5, 15))

    def cancel(self, name):
        if self.jobs:
            self.cancelled.add(job := self._rng.choice(sorted(self.jobs)))
            self.cluster.schedulers.request(name, local_requests.CancelJob(job), lambda reply: None)
            return job
        return None

    def watch(self, name):
        for job in self.jobs:

            def answered(reply, job=job):
                if isinstance(reply, LocalReply) and "data" in reply.data:
                    self.shown.setdefault(job, []).append(reply.data["data"])

            self.cluster.schedulers.request(name, local_requests.FollowJob(job, 0), answered)
        return f"through {name}"

    def wipe(self, name):
        # A job that a lone member took, with a warning, goes with that member's disk.
        if self._wipes < self.wipes_max and all(
            len(post.disk.records[job].job.replicas) == 3
            for post in [self.cluster.scheduler_hosts[name]]
            for job in post.disk.records
        ):
            return super().wipe(name)
        return None

    def _check_whole(self):
        cluster = self.cluster
        self.mended_in = cluster.periods_until(cluster.is_one_tree)
        cluster.sleep(25)
        for job, (spec, _) in list(self.jobs.items()):
            self._check_job(job, spec)
        # Jobs whose submitters heard nothing may run too.
        cluster.seconds_until(lambda: not cluster.leases(), FINISHING_S)
        for cache in (post.scheduler.stager.cache for post in cluster.scheduler_hosts.values()):
            cluster.seconds_until(partial(cache.make_room, cache.size, (), may_evict_wanted=True))

    def _check_job(self, job, spec):
        cluster = self.cluster
        found, items = cluster.finish(job, FINISHING_S), cluster.items(job)
        results = [item.ended for item in items if isinstance(item, journal.TaskResult)]
        counted = Counter(each.task for each in results)
        assert set(counted.values()) <= {1}, f"a task of {job} has several results"
        assert found["succeeded"] == sum(each.succeeded for each in results), found
        assert found["succeeded"] + found["failed"] == len(results), found
        if found["state"] == "cancelled":
            assert job in self.cancelled
        elif not (spec.resources.together and found["failed"]):
            assert sorted(counted) == list(range(spec.tasks)), f"a task of {job} has no result"
        printed = Counter(i[:2] for i in items if isinstance(i, journal.TaskOutput))
        for each in results:
            assert not each.succeeded or printed[each[:2]] == 1, "output is lost or repeated"
            target = f"{spec.output}/{each.task:0{len(str(spec.tasks - 1))}}"
            assert not (spec.output and each.succeeded) or target in cluster.storage.remote_files
        final = cluster.request(local_requests.FollowJob(job, 0))["data"]
        assert all(final.startswith(data) for data in self.shown.get(job, ())), "a result changed"


if __name__ == "__main__":
    main(JobSchedule, __doc__, __spec__.name)
