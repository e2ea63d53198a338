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

    def faults(self):
        return [*super().faults(), *[self.retire] * 5, self.drain, self.linger, self.linger]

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
            retiring.renew(cluster, name)
            self.invariants.forget(name)

    def before_retiring(self, name):
        """Waits until losing the member is only one fault."""
