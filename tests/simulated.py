"""A cluster of real members in the simulator, with the checks that many tests share."""

from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.local import GetStatus, Publish
from rackbank.policy.file import parse_policy
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.sims.cluster.world import MachineErrors, World
from rackbank.sims.ideal import solve_ideal
from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.location import domains

PERIOD = 0.5
POLICY = "[classes.a]\nshare = 60\n[classes.b]\nshare = 30\n[classes.c]\nshare = 10\n"


def racks(count, nodes):
    return {f"/r{rack}": f"r{rack}n[1-{nodes}]" for rack in range(1, count + 1)}


def rows(count=2, racks=2, nodes=4):
    return {
        f"/w{w}/r{r}": f"w{w}r{r}n[1-{nodes}]"
        for w in range(1, count + 1)
        for r in range(1, racks + 1)
    }


def settled(layout, **options):
    cluster = Simulated(layout, **options)
    cluster.run(12)
    return cluster


class Simulated:
    """A simulated cluster of running members, with methods to load, break and inspect it."""

    def __init__(
        self,
        layout,
        policy=POLICY,
        *,
        cpus=8,
        seed=1,
        network=None,
        flaws=None,
        encrypted=True,
        start=True,
        manager_rounds=1,
    ):
        """`layout` maps locations to hostlists. Names that start with "m" are manager-only."""
        self.policy = parse_policy(policy, "test")
        self.world = World(
            seed, network or NetworkConditions(jitter_s=0.0001), flaws or MachineErrors()
        )
        for location, names in layout.items():
            for name in expand_hostlist(names):
                size = cpus(name) if callable(cpus) else cpus
                self.world.add(name, location, size, manager_only=name.startswith("m"))
        self.hosts = self.world.hosts
        self.members = MemberDriver(
            self.world, policy, Timing(PERIOD, manager_rounds), encrypted=encrypted
        )
        for name in self.hosts if start else ():
            self.members.start(name)

    @property
    def now(self):
        return self.world.clock.now

    def run(self, periods):
        """Returns each class's mean usage meanwhile."""
        before = self.world.used()
        self.world.clock.run_until(self.now + periods * PERIOD)
        after = self.world.used()
        return {
            name: (after.get(name, 0) - before.get(name, 0)) / (periods * PERIOD)
            for name in self.policy.leaves
        }

    def demand(self, service_class, cpus, names=None):
        for name in expand_hostlist(names) if names else self.hosts:
            if self.hosts[name].machine.set_demand(self.now, service_class, cpus):
                self.members.work_arrived(name, service_class)

    def capacity(self):
        return sum(host.machine.cpus for host in self.hosts.values())

    def error(self, periods=1):
        """The worst class's distance from the ideal, in points, over the next periods."""
        nodes = [(host.machine.cpus, host.machine.demand()) for host in self.hosts.values()]
        ideal, usage = solve_ideal(self.policy, nodes), self.run(periods)
        return max(abs(usage[name] - ideal[name]) for name in ideal) / self.capacity() * 100

    def ask(self, name, request):
        replies = []
        self.members.request(name, request, replies.append)
        deadline = self.now + 30
        while not replies and self.now < deadline:
            self.world.clock.run_until(self.now + 0.01)
        return replies[0]

    def status(self, name=None):
        return self.ask(name or self.running()[0], GetStatus()).data

    def states(self, name=None):
        return {member["name"]: member["state"] for member in self.status(name)["members"]}

    def publish(self, name, kind, version, text):
        return self.ask(name, Publish(self.members.sign(kind, version, text)))

    def documents(self, name):
        return self.members.agents[name].member.documents

    def seats(self, name):
        return self.members.agents[name].member.seats

    def seatless(self, domain="/"):
        """The running members in a domain that manage nothing."""
        inside = (name for name in self.running() if domain in domains(self.hosts[name].location))
        return [name for name in inside if not self.seats(name)]

    def partition(self, names):
        for name, host in self.hosts.items():
            host.link.side = int(name in names)

    def cut(self, sources, targets):
        """In that direction only."""
        for name in sources:
            self.hosts[name].link.cut_from |= {self.hosts[target].link for target in targets}

    def heal(self):
        for host in self.hosts.values():
            host.link.side, host.link.cut_from = 0, frozenset()

    def is_one_tree(self):
        """Each domain has one manager, and every other member reports to one. It takes no time."""
        members = {name: self.members.agents[name].member for name in self.running()}
        wanted = {domain for name in members for domain in domains(self.hosts[name].location)}
        held = [domain for member in members.values() for domain in member.seats]
        if sorted(held) != sorted(wanted):
            return False
        by_address = {self.hosts[name].address: member for name, member in members.items()}
        return all(
            "/" in member.seats or self._is_child(address, by_address.get(member.manager))
            for address, member in by_address.items()
        )

    def _is_child(self, address, manager):
        seats = manager.seats.values() if manager else ()
        children = (seat.children.by_address.get(address) for seat in seats)
        return any(child and child.state(self.now) == "alive" for child in children)

    def periods_until(self, condition, limit=60):
        began = self.now
        while not condition():
            assert self.now - began < limit * PERIOD, "the condition never came true"
            self.world.clock.run_until(self.now + PERIOD / 20)
        return (self.now - began) / PERIOD

    def running(self):
        return [name for name, agent in self.members.agents.items() if agent.member]

    def manager(self, domain):
        (name,) = self.members.managers_of(domain)
        return name

    def term(self, domain):
        return self.members.agents[self.manager(domain)].member.seats[domain].term

    def assert_one_tree(self):
        """Each domain has one manager, and a walk from the root finds every running member."""
        running = self.running()
        wanted = {domain for name in running for domain in domains(self.hosts[name].location)}
        held = [d for name in running for d in self.members.agents[name].member.seats]
        assert sorted(held) == sorted(wanted)
        status = self.status(self.manager("/"))
        assert {m["name"] for m in status["members"] if m["state"] == "alive"} == set(running)
        assert {m["domain"]: m["member"] for m in status["managers"]} == {
            domain: self.manager(domain) for domain in wanted
        }
