"""The seeded schedules of faults, with VMs being made, moved and ended through them.

    python -m tests.failures.vm_schedules 10000          # that many, on every core
    python -m tests.failures.vm_schedules 1 --first 42   # replays one, and tells its story

No guest ever runs twice, or from an outdated memory. Once the faults stop, every VM is listed as it
truly is, none has stopped without cause, and all can be destroyed without a trace. Members are
retired too, and in the end every VM's record is on the three members that it names.
"""

from rackbank.common.rpc import ErrorReply
from rackbank.scheduling import local_requests
from tests.failures.retiring_schedules import RetiringSchedule
from tests.failures.schedules import main
from tests.scheduling.cluster import JOBS_ON
from tests.vms.cluster import ROOT, VmCluster, on

NAMES = "uvw"
VERBS = ["migrate"] * 5 + ["suspend", "resume", "resume", "pause", "unpause", "start", "create"]


class VmSchedule(RetiringSchedule):
    policy_end = JOBS_ON

    def build(self, layout, **options):
        self.made, self.harmed, self.has_lost_a_node = {}, set(), False
        self._pairs = 0
        return VmCluster(layout, cpus=2, **options)

    def faults(self):
        vms = [self.command] * 8 + [self.disrupt_a_command] * 10 + [self.race] * 2
        return [*super().faults(), *vms, self.end, self.crash, self.force]

    def run(self):
        for name in NAMES:
            self._begin("create", name, self._victim())
        self.cluster.sleep(self._rng.choice([0.1, 3, 3]))
        super().run()

    def _begin(self, verb, name, via, **fields):
        if verb in ("create", "migrate", "start", "resume") and self._rng.random() < 0.5:
            fields |= on(self._rng.choice(self._names))
        replies = self.cluster.begin(verb, name, via=via, **fields)
        if verb == "create":
            self.made.setdefault(name, []).append(replies)
        return f"{verb} {name} through {via} {fields}"

    def command(self, via):
        return self._begin(self._rng.choice(VERBS), self._rng.choice(NAMES), via)

    def store_through(self, name):
        self._pairs += 1
        self.harmed.add(vm := f"pair{self._pairs}")
        for verb, fields in (("create", {}), ("shutdown", {"force": True})):
            self.cluster.begin(verb, vm, via=name, **fields)
            self.cluster.sleep(2)

    def use_through(self, *names):
        for name in names:
            self.cluster.begin("start", f"pair{self._pairs}", via=name)

    def race(self, via):
        verb, name = self._rng.choice(["resume", "start", "migrate"]), self._rng.choice(NAMES)
        return [self._begin(verb, name, each) for each in (via, self._victim())]

    def disrupt_a_command(self, via):
        """Fails one of the members involved, at some step of the handover."""
        cluster, rng = self.cluster, self._rng
        story, deadline = self.command(via), cluster.now + rng.choice([0.2, 1, 4, 4, 4])
        while cluster.now < deadline and not self._handovers():
            cluster.world.clock.run_until(cluster.now + 0.002)
        cluster.world.clock.run_until(cluster.now + rng.choice([0, 0.012]) * rng.random())
        parties = [name for vm in self._handovers() for name in (vm.primary, vm.target.node)]
        parties = parties or [via, *(each.host.name for each in cluster.monitors.guests.values())]
        fault = rng.choice([self.kill, self.crash, self.partition, self.cut, self.pause])
        return f"{story}; {fault.__name__} {fault(rng.choice(parties))}"

    def _handovers(self):
        disks = (post.disk for post in self.cluster.scheduler_hosts.values())
        return [each.vm for disk in disks for each in disk.vms.values() if each.vm.target]

    def end(self, via):
        self.harmed.add(name := self._rng.choice(NAMES))
        verb, force = self._rng.choice(["shutdown", "destroy"]), self._rng.random() < 0.5
        return self._begin(verb, name, via, force=force)

    def force(self, via):
        """Forces a start only when no guest runs, as only the disk's lock stops a wrong one."""
        self.cluster.sleep(5)
        name, guests = self._rng.choice(NAMES), self.cluster.monitors.guests
        if any(each.vm.name == name for each in guests.values()):
            return None
        self.harmed.add(name)
        replies = self.cluster.begin("start", name, via=via, user=ROOT, force=True)
        deadline = self.cluster.now + 50
        self.cluster.seconds_until(lambda: replies or self.cluster.now > deadline)
        return f"{name} through {via}: {replies}"

    def crash(self, name):
        self._harm(name)
        return super().crash(name)

    def wipe(self, name):
        if self._wipes < self.wipes_max:
            self.crash(name)
            self.has_lost_a_node = True
            self.harmed |= {vm.name for vm in self._handovers() if vm.target.node == name}
        return super().wipe(name)

    def _harm(self, node):
        guests = self.cluster.monitors.guests.values()
        self.harmed |= {each.vm.name for each in guests if each.host.name == node}

    def before_retiring(self, name):
        self.cluster.seconds_until(self._is_replicated)
        self._harm(name)
        self.has_lost_a_node = True

    def _is_replicated(self):
        """Whether the latest record of every VM names three replicas, and all of them have it."""
        disks = {name: post.disk.vms for name, post in self.cluster.scheduler_hosts.items()}
        stored = (each.vm for vms in disks.values() for each in vms.values())
        latest = {vm.id: vm for vm in sorted(stored, key=lambda vm: vm.version)}
        return all(
            len(vm.replicas) == 3
            and not (vm.target or vm.operation)
            and all(
                vm.id in disks[n] and disks[n][vm.id].vm.version == vm.version for n in vm.replicas
            )
            for vm in latest.values()
            if vm.state != "destroyed"
        )

    def _check_whole(self):
        cluster, monitors = self.cluster, self.cluster.monitors
        self._settle()
        self._replace_machines()
        self._settle()
        listed = cluster.request(local_requests.ListVms())["vms"]
        for vm in listed:
            self._tell(vm)
            guests = [each for each in monitors.guests.values() if each.vm.id == vm["id"]]
            truth = [(g.host.name, "running" if g.is_running else "paused") for g in guests]
            is_inactive = vm["state"] in ("stopped", "suspended")
            assert truth == ([] if is_inactive else [(vm["node"], vm["state"])]), (vm, truth)
            assert vm["state"] != "stopped" or vm["name"] in self.harmed, vm
        for name in self.made.keys() - self.harmed:
            made = [r[0]["id"] for r in self.made[name] if r and not isinstance(r[0], ErrorReply)]
            assert {*made} <= {vm["id"] for vm in listed}, f"{name} is lost"
        for vm in listed:
            if vm["state"] == "suspended":
                assert cluster.do("resume", vm["id"])["state"] == "running"
            cluster.do("destroy", vm["id"])
        cluster.seconds_until(lambda: not (monitors.guests or cluster.vm_leases()), 45)
        cluster.seconds_until(lambda: self.has_lost_a_node or not cluster.leftovers(), 45)
        assert not cluster.vms()

    def _settle(self):
        """Waits until no command is under way, and the records have stood still for a while."""
        servers = [post.scheduler.vms for post in self.cluster.scheduler_hosts.values()]
        quiet_s, deadline = 0, self.cluster.now + 120
        while quiet_s < 4:
            assert self.cluster.now < deadline, "the VMs never come to rest"
            self.cluster.sleep(1)
            is_busy = any(
                each.instances.busy
                or any(o.reply is None for o in each._for_users._by_token.values())
                for each in servers
            )
            # The target of an abandoned handover keeps its instance until the lease runs out.
            used = {vm.lease for each in servers for vm in each.records.by_id.values()}
            is_busy |= not used.issuperset(self.cluster.monitors.guests)
            quiet_s = 0 if is_busy or not self._is_replicated() else quiet_s + 1


if __name__ == "__main__":
    main(VmSchedule, __doc__, __spec__.name)
