"""The seeded schedules of faults, with jobs running through them.

    python -m tests.failures.job_schedules 10000          # that many, on every core
    python -m tests.failures.job_schedules 1 --first 42   # replays one, and tells its story

No node is ever overbooked. Once the faults stop, every job whose id was given must finish, with one
counted result for each task, and with every result that a user had already been shown. Some jobs
have inputs, outputs or speculation, and in some schedules a node fails every task.
Every counted output is written, and no cache keeps a pin.

Members are retired, journals are damaged and records vanish too. No epoch ever has two masters, and
no committed entry changes. In the end every job has three whole copies, on the members it names.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobSpec
from tests.failures.retiring_schedules import RetiringSchedule
from tests.failures.schedules import main
from tests.scheduling.cluster import JOBS_ON, G, JobCluster, command, need
from tests.scheduling.retiring import OPERATOR, journals_of

FINISHING_S = 600


def _is_sound(stored, length):
    last_epoch = stored.epoch_starts[-1][0] if stored.epoch_starts else 0
    return length >= stored.record.final_length and stored.record.is_caught_up((last_epoch, length))


class JobSchedule(RetiringSchedule):
    policy_end = JOBS_ON + "grace = 1\n"

    def build(self, layout, **options):
        self.jobs, self.cancelled, self.shown = {}, set(), {}
        placement = self._rng.choice(["Q", "QF", "QP", "QFP", "greedy"])
        self.policy_end += f'placement = "{placement}"\n'
        cluster = JobCluster(layout, cpus=2, jobs=f'placement = "{placement}"', **options)
        rng = cluster.world.rng("failing tasks")
        bad = rng.choice(sorted(cluster.hosts)) if options["seed"] % 3 == 0 else None
        cluster.code_of = lambda start: int(rng.random() < 0.03 or start.node == bad)
        cluster.slowdown = {rng.choice(sorted(cluster.hosts)): 4}
        self._masters, self._committed, self._checked, self._damaged = {}, {}, {}, set()
        check = cluster.schedulers.after_step
        cluster.schedulers.after_step = lambda host: (check(host), self._check_replicas(host))
        return cluster

    def _check_replicas(self, host):
        server, name = host.scheduler.job_server, host.agent.host.name
        for job, master in server.masters.items():
            first = self._masters.setdefault((job, master._epoch), name)
            assert first == name, f"{job} has two masters"
        for job, replica in server.unfinished.items():
            if (
                self._checked.get(replica, 0) < replica.committed
                and (name, job) not in self._damaged
            ):
                self._checked[replica] = replica.committed
                ours = bytes(host.disk.journals[job][: replica.committed])
                shorter, longer = sorted([ours, self._committed.get(job, b"")], key=len)
                assert longer.startswith(shorter), f"a committed entry of {job} has changed"
                self._committed[job] = longer

    def faults(self):
        jobs = [self.submit] * 5 + [self.kill_master] * 3 + [self.crash, self.watch] * 2
        data = [self.stall, self.corrupt, self.damage, self.damage, self.cut_while_down]
        return [*super().faults(), *jobs, *data, self.cancel, self.lose_record, self.lose_record]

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

        self._submitted_at = self.cluster.now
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

    def damage(self, _):
        """Empties, cuts or garbles one copy of a journal, on a member that runs on or restarts."""
        rng, job = self._rng, self._rng.choice(sorted(self.jobs) or [None])
        if self._wipes >= self.wipes_max or len(names := self._whole_copies(job)) < 3:
            return None
        self._wipes += 1
        self._damaged.add((name := rng.choice(names), job))
        data = self.cluster.scheduler_hosts[name].disk.journals[job]
        at = rng.choice([0, rng.randrange(len(data))])
        data[at:] = rng.choice([b"", bytes([data[at] ^ 1]) + data[at + 1 :]])
        if rng.random() < 0.5:
            self._members.kill(name)
            self._members.start(name)
        return f"{job} on {name} at {at}"

    def lose_record(self, via):
        """Removes one record under its agent, and may then retire another of the job's replicas."""
        cluster, rng = self.cluster, self._rng
        job = rng.choice(sorted(self.jobs) or [None])
        if self._wipes >= self.wipes_max or len(names := self._whole_copies(job)) < 3:
            return None
        self._wipes += 1  # The agent may restart before it notices, and so lose its vote.
        name, other = rng.sample(names, 2)
        self._damaged.add((name, job))
        del cluster.scheduler_hosts[name].disk.records[job]
        if rng.random() < 0.3:
            return f"{job} on {name}"
        self._members.stop(other)
        review = local_requests.ReviewMembers((other,), forget=True)
        cluster.schedulers.request(via, review, lambda reply: None, OPERATOR)
        cluster.sleep(8)
        return f"{job} on {name}, and {other} is forgotten"

    def cut_while_down(self, _):
        """Leaves a job with one copy that lags, one that is cut, and a whole one that is down."""
        cluster, rng = self.cluster, self._rng
        running = [(n, job) for n in cluster.running() for job in self._masters_on(n)]
        master, job = rng.choice(running or [(None, None)])
        names = self._whole_copies(job)
        if self._wipes >= self.wipes_max or len(names) < 3 or master not in names:
            return None
        lagging, damaged = rng.sample([name for name in names if name != master], 2)
        self._members.kill(lagging)
        cluster.sleep(2)
        if master not in self._whole_copies(job) or job not in self._masters_on(master):
            return None
        self._wipes += 1
        self._damaged.add((damaged, job))
        self._members.kill(master)
        data = cluster.scheduler_hosts[damaged].disk.journals.get(job, bytearray())
        del data[rng.randint(0, len(data)) :]
        self._members.start(damaged)
        self._members.start(lagging)
        cluster.sleep(8)
        return f"{job} on {damaged}, while {lagging} lags and {master} is down"

    def _masters_on(self, name):
        scheduler = self.cluster.scheduler_hosts[name].scheduler
        return scheduler.job_server.masters if scheduler else {}

    def store_through(self, name):
        self.submit(name)
        self.cluster.sleep(2)

    def _whole_copies(self, job):
        """The members that have the job's latest replicas on disk, and all that was committed."""
        disks = {
            n: p.disk for n, p in self.cluster.scheduler_hosts.items() if job in p.disk.records
        }
        sets = {n: d.records[job].replica_set for n, d in disks.items()}
        serials = {name: each.serial if each else 0 for name, each in sets.items()}
        return [
            name
            for name, disk in disks.items()
            if serials[name] == max(serials.values()) and name in disk.records[job].job.replicas
            if (data := disk.journals.get(job)) and data.startswith(self._committed.get(job, b""))
            if _is_sound(disk._load(disk.records[job]), len(data))
        ]

    def kill_master(self, name):
        masters = [*filter(self._masters_on, self._names)]
        return self._rng.choice([self.kill, self.crash, self.pause])(
            self._rng.choice(masters or [name])
        )

    def cancel(self, name):
        if self.jobs:
            self.cancelled.add(job := self._rng.choice(sorted(self.jobs)))
            self.cluster.schedulers.request(name, local_requests.CancelJob(job), lambda reply: None)
            return job
        return None

    def watch(self, name):
        for job in self.jobs:

            def answered(reply, job=job):
                # What one replica shows of a job that it has cancelled alone may yet be replaced.
                if (
                    isinstance(reply, LocalReply)
                    and "data" in reply.data
                    and not self._is_provisional(job)
                ):
                    self.shown.setdefault(job, []).append(reply.data["data"])

            self.cluster.schedulers.request(name, local_requests.FollowJob(job, 0), answered)
        return f"through {name}"

    def wipe(self, name):
        # A job that a lone member took, with a warning, goes with that member's disk.
        records = self.cluster.scheduler_hosts[name].disk.records
        is_safe = all(
            len(each.job.replicas) == 3
            and (not self._was_moved(job) or len(self._whole_copies(job)) == 3)
            for job, each in records.items()
        )
        return super().wipe(name) if is_safe else None

    def _was_moved(self, job):
        records = (post.disk.records.get(job) for post in self.cluster.scheduler_hosts.values())
        return any(each and each.replica_set and each.replica_set.serial for each in records)

    def _check_whole(self):
        cluster = self.cluster
        self._replace_machines()
        cluster.sleep(max(0.01, self._submitted_at + 25 - cluster.now))
        for job, (spec, _) in list(self.jobs.items()):
            self._check_job(job, spec)
        # Jobs whose submitters heard nothing may run too.
        cluster.seconds_until(lambda: not cluster.leases(), FINISHING_S)
        for cache in (post.scheduler.stager.cache for post in cluster.scheduler_hosts.values()):
            cluster.seconds_until(partial(cache.make_room, cache.size, (), may_evict_wanted=True))

    def _check_job(self, job, spec):
        cluster = self.cluster
        cluster.finish(job, FINISHING_S)
        self._read_damaged(job)
        cluster.seconds_until(partial(self._is_replicated, job), FINISHING_S)
        found, items = cluster.job(job), cluster.items(job)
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
        (whole, *_) = (journals := journals_of(cluster, job)).values()
        assert whole.startswith(self._committed.get(job, b"")), (
            f"a committed entry of {job} is lost"
        )
        assert sorted(found["holders"]) == sorted(journals), (found, [*journals])

    def _is_replicated(self, job):
        """Whether exactly three members have the finished job, alike and whole."""
        journals = journals_of(self.cluster, job)
        records = [self.cluster.scheduler_hosts[name].disk.records[job] for name in journals]
        is_named = all(
            each.final and each.job.replicas.keys() == journals.keys() for each in records
        )
        return is_named and len(journals) == 3 and len(set(journals.values())) == 1

    def _is_provisional(self, job):
        records = (post.disk.records.get(job) for post in self.cluster.scheduler_hosts.values())
        return any(each and each.is_provisional for each in records)

    def before_retiring(self, name):
        for job in sorted({*self.jobs, *self._committed}):  # Some submitters heard nothing.
            self._read_damaged(job)
            self.cluster.seconds_until(lambda job=job: len(self._whole_copies(job)) == 3)

    def _read_damaged(self, job):
        """A garbled byte, or a missing record, is found only when it is read."""
        for name in (name for name, damaged in self._damaged if damaged == job):
            scheduler = self.cluster.scheduler_hosts[name].scheduler
            if replica := scheduler.job_server._replica(job):
                scheduler._rpc.start(replica._exclusively(replica._verify()))
                scheduler._rpc.start(replica.read_spec())


if __name__ == "__main__":
    main(JobSchedule, __doc__, __spec__.name)
