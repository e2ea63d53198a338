"""Retiring machines, as a fault that the schedules of jobs and of VMs share."""

from dataclasses import replace

from rackbank.hierarchy.wire.local import Publish
from rackbank.scheduling.local_requests import ReviewMembers
from tests.failures.schedules import Schedule
from tests.scheduling import retiring


class RetiringSchedule(Schedule):
    """Retires members amid the faults, and then one at a time, once the faults have stopped.

    A member that is retired amid faults may have had records that could be copied nowhere, so it
    comes back with its disk, as an old replica. One that is retired afterwards loses its disk.
    """

    slow_rate = None
    wipes_max = 1
    """A record is acknowledged once it is on two disks."""
    has_load = False

    def run(self):
        """Members that are started from here on have a wall clock, and so record events."""
        if self.cluster.world.rng("events").random() < 0.25:
            self._members.wall_offset_s = 0.0
        super().run()

    def faults(self):
        retiring_faults = [*[self.retire] * 5, self.drain, self.split_a_pair]
        return [*super().faults(), *retiring_faults, self.linger, self.linger]

    def without(self, *names):
        """Leaves out some kinds of fault, so that a seed that predates them means the same."""
        faults = [each for each in self.faults() if each.__name__ not in names]
        self.faults = lambda: faults
        return self

    def split_a_pair(self, name):
        """Gives a record just two replicas, and has each of them forget the other."""
        other = self._rng.choice([each for each in self._names if each != name])
        self.cluster.partition([name, other])
        self._members.start(other)
        self._members.start(name)
        self.cluster.sleep(5)
        self.store_through(name)
        retiring.forget_each_other(self.cluster, name, other)
        self.use_through(name, other)
        return f"{name} and {other}"

    def store_through(self, name):
        """Makes a record."""

    def use_through(self, *names):
        """Has each of these members act on that record, if it doesn't by itself."""

    def linger(self, _):
        """Long enough for leases to be given up, and for masters and replicas to be replaced."""
        self.cluster.sleep(self._rng.uniform(5, 15))

    def holders(self):
        """The members that store some record."""
        posts = self.cluster.scheduler_hosts.items()
        return [name for name, post in posts if post.disk.records or post.disk.vms]

    def drain(self, via):
        if via not in self.cluster.running():
            return None
        documents, names = self.cluster.documents(via), self._some(self._rng.choice([0.2, 0.5]))
        text = replace(documents.modes, drained=frozenset(names)).text()
        mode = self._members.sign("mode", documents.full_version_of("mode")[0] + 1, text)
        self._members.request(via, Publish(mode), lambda reply: None)
        return f"{names} through {via}"

    def retire(self, via):
        """Forgets a member that is down, or one that only seems to be."""
        name = self._rng.choice(self.holders() or self._names)
        fault = self._rng.choice([self.stop, self.crash, self.crash, self.isolate])
        fault(name)
        for _ in range(self._rng.choice([1, 3, 8])):
            self.cluster.sleep(self._rng.uniform(0, 2))
            review = ReviewMembers((name,), forget=True)
            self.cluster.schedulers.request(via, review, lambda reply: None, retiring.OPERATOR)
        return f"{name} after {fault.__name__}, through {via}"

    def isolate(self, name):
        self.cluster.partition([name])

    def crash(self, name):
        self.cluster.schedulers.crash(name)
        return f"{name} with its work"

    def _mend(self):
        super()._mend()
        cluster = self.cluster
        self.mended_in = cluster.periods_until(cluster.is_one_tree)
        if any(cluster.documents(name).modes.drained for name in self._names):
            cluster.sleep(3)  # For the latest version to reach the member that publishes the next.
            retiring.set_drained(cluster, [])

    def _replace_machines(self):
        """Replaces some of the members that store records; in one schedule in ten, all members."""
        cluster, rng = self.cluster, self._rng
        holders = self.holders()
        names = rng.sample(holders, min(len(holders), rng.choice([0, 1, 2])))
        for name in self._names if rng.random() < 0.1 else names:
            self._tell(f"{cluster.now:6.2f} s  {name} is replaced")
            self.before_retiring(name)
            found = retiring.retire(cluster, name, drain=rng.random() < 0.5)
            assert not found["stranded"], found
            self.invariants.forget(name)
            retiring.renew(cluster, name)

    def before_retiring(self, name):
        """Waits until losing the member is only one fault."""
