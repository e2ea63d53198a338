"""Seeded schedules of faults on a simulated cluster.

    python -m tests.failures.schedules 10000          # that many, on every core
    python -m tests.failures.schedules 1 --first 42   # replays one, and prints each fault
    python -m tests.failures.schedules 500 --first 2000 --jobs 2   # seeds 2000 to 2499

First the cluster is broken at random, with the invariants checked at every step. Then the faults
stop, and it must become one tree with one policy and settled shares, by a deadline.
"""

import argparse
import gc
import multiprocessing
import random
import sys
import time
import traceback
from dataclasses import replace
from functools import partial

from rackbank.common.gc_tuning import infrequent_gc
from rackbank.hierarchy.documents.store import open_conflicts
from rackbank.hierarchy.wire.local import LocalReply, Publish
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.topology.address import join_address
from rackbank.topology.location import domains
from tests.failures.invariants import Invariants
from tests.simulated import PERIOD, Simulated, racks, rows

LAYOUTS = [
    racks(1, 9),
    racks(3, 4),
    racks(5, 2),
    rows(2, 2, 3),
    {"/r1": "r1n[1-4],m1", "/r2": "r2n[1-3]", "/": "top"},
    {"/w1/r1": "a[1-3],m1", "/w1/r2": "b[1-2],m2", "/w2/r1/c1": "c[1-2]", "/w2": "d"},
]
FAULTS = 10
MENDING_PERIODS = 30
PROGRESS_S = 60


class Schedule:
    """One random cluster and one random sequence of faults, both drawn from a seed."""

    wipes_max = 2
    """Three lost disks may be the three that hold a policy."""
    policy_end = ""
    has_load = True
    slow_rate = 50e3
    """In one schedule in five, every link has this many bits a second during the faults."""

    def __init__(self, seed, tell=lambda line: None):
        self._rng = rng = random.Random(seed)
        self._tell = tell
        network = NetworkConditions(
            loss=rng.choice([0, 0, 0.1, 0.2]),
            duplicate=rng.choice([0, 0.1]),
            delay_s=0.003,
            jitter_s=0.003,
        )
        layout = rng.choice(LAYOUTS)
        self.cluster = self.build(layout, seed=seed, network=network, encrypted=seed % 4 == 0)
        self.invariants = Invariants(self.cluster)
        self._members, self._names = self.cluster.members, list(self.cluster.hosts)
        self._locations = list(layout)
        self._wipes = self._moves = 0
        self._applying = []
        self._is_slow = self.slow_rate and seed % 5 == 0
        tell(f"{layout}\n{network}")

    def build(self, layout, **options):
        return Simulated(layout, **options)

    def faults(self):
        faults = [self.kill] * 3 + [self.restart, self.apply, self.heal] * 2
        faults += [self.kill_with_successors, self.stop, self.pause, self.partition, self.cut]
        return [*faults, self.wipe, self.move, self.fill_disk]

    def run(self):
        cluster, rng = self.cluster, self._rng
        if self.has_load:
            cluster.demand("a", 8)
            cluster.demand("b", 8)
            cluster.demand("c", 8, ",".join(self._names[::3]))
        cluster.run(rng.choice([1, 8]))
        if self._is_slow:
            links = cluster.world.network
            links.conditions = replace(links.conditions, bits_per_s=self.slow_rate)
        faults = self.faults()
        for _ in range(FAULTS):
            fault = rng.choice(faults)
            self._tell(f"{cluster.now:6.2f} s  {fault.__name__} {fault(self._victim()) or ''}")
            cluster.run(rng.choice([0.01, 0.5, 3, 8]) * rng.random())
        self._mend()
        self._check_whole()

    def _victim(self):
        """Picks a member to break: managers more often than others."""
        name = self._rng.choice(self._names)
        domain = self._rng.choice(domains(self.cluster.hosts[name].location))
        managers = self._members.managers_of(domain) if self._rng.random() < 0.5 else []
        return managers[0] if managers else name

    def kill(self, name):
        self._members.kill(name)
        return name

    def kill_with_successors(self, name):
        """Kills a member together with the successors of all its seats."""
        seats = self.cluster.seats(name).values() if name in self.cluster.running() else ()
        successors = {address for seat in seats for address in seat.info.successors}
        names = [name, *(n for n, host in self.cluster.hosts.items() if host.address in successors)]
        return [self.kill(each) for each in names]

    def stop(self, name):
        self._members.stop(name)
        return name

    def restart(self, name):
        down = [each for each in self._names if each not in self.cluster.running()]
        name = self._rng.choice([name, *down])
        self._members.start(name)
        return name

    def pause(self, name):
        self._members.pause(name, seconds := self._rng.uniform(0.1, 4))
        return f"{name} for {seconds:.2f} s"

    def partition(self, name):
        hosts = self.cluster.hosts
        rack = [each for each in self._names if hosts[each].location == hosts[name].location]
        side = self._rng.choice([rack, [name], self._some(0.4)])
        self.cluster.partition(side)
        return side

    def cut(self, name):
        others = self._some(self._rng.choice([0.2, 0.6, 1]))
        sources, targets = self._rng.choice([([name], others), (others, [name])])
        self.cluster.cut(sources, targets)
        return f"{sources} to {targets}"

    def heal(self, _):
        self.cluster.heal()

    def wipe(self, name):
        if self._wipes < self.wipes_max:
            self._wipes += 1
            self._members.wipe(name)
            self.invariants.forget(name)
            self._members.start(name)
            return name
        return None

    def move(self, name):
        """Moves a member to another rack, another address, or both. Seeds keep their addresses."""
        self._members.kill(name)
        host = self.cluster.hosts[name]
        host.location = self._rng.choice([host.location, self._rng.choice(self._locations)])
        if name not in self._names[:3] and self._rng.random() < 0.6:
            self._moves += 1
            host.address = join_address(f"10.9.0.{self._moves}", 7440)
        self.invariants.forget(name)
        self._members.start(name)
        return f"{name} to {host.location} at {host.address}"

    def fill_disk(self, name):
        self._members.agents[name].disk_full = True
        self.invariants.forget(name)
        self.invariants.unreliable.add(name)
        return name

    def apply(self, name):
        if name not in self.cluster.running():
            return None
        documents = self.cluster.documents(name)
        version, digest = documents.full_version_of("policy")
        text = "".join(f"[classes.{c}]\nshare = {self._rng.randint(10, 60)}\n" for c in "abc")
        settled = [each.document.hash for each in open_conflicts(documents.history)]
        policy = self._members.sign(
            "policy", version + 1, text + self.policy_end, (digest, *settled)
        )

        def answered(reply):
            self._applying.remove((name, member))
            if isinstance(reply, LocalReply) and reply.data["copies"] > self.wipes_max:
                self.invariants.acknowledged.append(policy)

        member = self._members.agents[name].member
        self._applying.append((name, member))
        self._members.request(name, Publish(policy), answered)
        return f"version {policy.version} through {name}"

    def _some(self, part):
        return [name for name in self._names if self._rng.random() < part]

    def _mend(self):
        cluster = self.cluster
        self._tell(f"{cluster.now:6.2f} s  the faults stop")
        cluster.heal()
        cluster.world.network.conditions = NetworkConditions()
        for name, agent in self._members.agents.items():
            assert agent.quit_reason is None
            agent.disk_full = False
            if agent.member is None:
                self._members.start(name)
        awake_at = max(agent.resumes_at for agent in self._members.agents.values())
        cluster.run(max(0.01, (awake_at - cluster.now) / PERIOD))

    def _check_whole(self):
        cluster = self.cluster
        if self._is_slow:  # Members notice a recovery only in their turns, but all must.
            cluster.periods_until(lambda: self._slowest_pace() == 1, 6 * MENDING_PERIODS)
        self.mended_in = cluster.periods_until(cluster.is_one_tree, MENDING_PERIODS)
        self._mended_at = cluster.now
        cluster.periods_until(lambda: self._is_at_rest() and self._agrees(), 2 * MENDING_PERIODS)
        cluster.assert_one_tree()
        documents = cluster.documents(self._names[0])
        assert all(policy in documents for policy in self.invariants.acknowledged)
        cluster.policy = documents.policy
        cluster.periods_until(lambda: cluster.error(2) < 1, MENDING_PERIODS)
        assert cluster.is_one_tree()
        assert cluster.error(2) < 1

    def _slowest_pace(self):
        return max(agent.member._clock.pace.slowest for agent in self._members.agents.values())

    def _is_at_rest(self):
        """No apply is under way, and no hand-over to a manager-only member is still to come."""
        members, now = self._members, self.cluster.now
        return (
            now - max(self._mended_at, members.manager_changes[-1].t) > 12 * PERIOD
            and not any(members.agents[name].member is member for name, member in self._applying)
            and self.cluster.is_one_tree()
        )

    def _agrees(self):
        """Whether all members have one policy and history on disk, and hold new terms."""
        cluster = self.cluster
        stores = [cluster.documents(name) for name in self._names]
        terms = {d: seat.term for name in self._names for d, seat in cluster.seats(name).items()}
        return (
            len({documents.versions for documents in stores}) == 1
            and not any(documents.unstored for documents in stores)
            and all(term >= self.invariants.highest_terms[d] for d, term in terms.items())
        )


def _outcome(kind, seed):
    began_s, failure, steps, mended_in = time.process_time(), None, 0, 0
    gc.freeze()  # The collection below then looks only at this schedule's objects.
    with infrequent_gc():
        try:
            (schedule := kind(seed)).run()
            steps, mended_in = schedule.invariants.steps, schedule.mended_in
        except Exception:
            failure = traceback.format_exc(limit=-2)
    schedule = None
    gc.collect()
    return seed, failure, steps, mended_in, time.process_time() - began_s


def main(kind, description, module, arguments=None):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("count", type=int, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="how many processes; by default one for each core")
    options = parser.parse_args(arguments)
    if min(options.count, 1 if options.jobs is None else options.jobs) < 1:
        parser.error("count and --jobs must be 1 or more")
    if options.count == 1:
        kind(options.first, print).run()
        return
    began = told_at = time.monotonic()
    failed, steps, slowest, cpu_s = [], 0, (0, 0), 0.0
    with multiprocessing.Pool(options.jobs) as pool:
        seeds = range(options.first, options.first + options.count)
        outcomes = pool.imap(partial(_outcome, kind), seeds)
        for done, (seed, failure, checked, mended_in, used_s) in enumerate(outcomes, 1):
            cpu_s += used_s
            steps, slowest = steps + checked, max(slowest, (mended_in, seed))
            if failure:
                failed.append(seed)
                print(f"{failure}Replay: python -m {module} 1 --first {seed}\n", flush=True)
            if time.monotonic() - told_at >= PROGRESS_S:
                told_at = time.monotonic()
                left_min = (told_at - began) * (options.count / done - 1) / 60
                progress = f"Done up to seed {seed}: {len(failed)} failed, {left_min:.0f} min left"
                print(progress, file=sys.stderr)
    print(
        f"{len(failed)} of {options.count:,} schedules failed; {steps:,} steps checked; the "
        f"slowest, {slowest[1]}, was one tree {slowest[0]:.1f} periods after its faults; "
        f"{time.monotonic() - began:.0f} s, and {cpu_s / options.count:.2f} s of CPU for each"
    )
    if failed:
        print("Failed seeds:", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(Schedule, __doc__, __spec__.name)
