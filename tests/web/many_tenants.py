"""A made-up cluster of 1,000 busy users on 5,000 nodes, to put behind the HTTP service."""

from dataclasses import replace
from functools import partial

import trio

from rackbank.agents.computing import compute_in_thread
from rackbank.banking.reports import UsageReport
from rackbank.banking.root import BudgetController
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.queries import class_load, members, shares, users
from rackbank.hierarchy.queries.totals import totals_of
from rackbank.hierarchy.rpc import Computation
from rackbank.hierarchy.wire import local, requests
from rackbank.hierarchy.wire.codec import REPLIES
from rackbank.hierarchy.wire.requests import MemberEntry, MemberList, Subtotal, Subtotals
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent

LABS, RACKS, NODES_PER_RACK, CPUS = 20, 125, 40, 64.0


class ManyTenants(SimulatedAgent):
    """The real queries run, on peers' replies that are decoded anew each time, as an agent's are.

    In each of 20 labs, `lab7/user7x0` and so on is short, and `lab7/user7x1` is held by a cap.
    `lab0/user0x2` is hogging, and the node `r7n3` is dead.
    """

    def __init__(self, users_per_lab=50):
        capacity = RACKS * NODES_PER_RACK * CPUS
        due = capacity / LABS / users_per_lab
        policy = "".join(
            f"[classes.lab{lab}]\n"
            f'[classes."lab{lab}/{{user}}"]\nmatch = {{ groups = ["lab{lab}"] }}\n'
            f'[classes."lab{lab}/user{lab}x1"]\nmax = {due / 4}\n'
            for lab in range(LABS)
        )
        super().__init__(settled(racks(1, 1), policy=policy), "r1n1")
        usage = {
            f"lab{lab}/user{lab}x{user}": due if user > 1 else due / 4
            for lab in range(LABS)
            for user in range(users_per_lab)
        }
        usage["lab0/user0x2"] = 10 * due
        self._loads = {name: (cpus, 20 * due, 1.0) for name, cpus in usage.items()}
        report, root = UsageReport(capacity, self._loads), BudgetController()
        report.quota_claims = {n: (due / 4, due, 1.0, 1.0) for n in usage if n.endswith("x1")}
        root.allocate(self.cluster.policy, report)
        self._totals = replace(
            totals_of(report),
            contention=dict.fromkeys(usage, (float(RACKS), 0.0, 0.0, 0.0)),
            recent=root.recent_use(0.0),
            nodes=RACKS * NODES_PER_RACK - 1,
        )
        self._encoded = {}

    async def ask(self, request, /, **fields):
        """As in an agent, other tasks run between replies, and a `Computation` has a thread."""
        self.asked.append(request)
        if not (coroutine := self._start(request, fields)):
            return super().answer(request, **fields)
        result = None
        try:
            while True:
                step = coroutine.send(result)
                is_batch = isinstance(step, list)
                result = [await self._take(e) for e in step] if is_batch else await self._take(step)
        except StopIteration as stop:
            if isinstance(stop.value, ErrorReply):
                raise stop.value.as_error() from None
            return stop.value.data | {"asked": {"name": self.name}}

    def answer(self, request, **fields):
        return trio.run(partial(self.ask, request, **fields))

    def _start(self, request, fields):
        view, documents = self.health.member._view, self.health.member.documents
        queries = {
            "GetShares": (shares.get_shares, view, documents),
            "GetBreakdown": (shares.get_breakdown, view, documents),
            "Explain": (shares.explain_class, view, documents),
            "GetStatus": (members.get_status, view, documents),
            "GetLoads": (class_load.get_loads, view),
            "GetClassWork": (class_load.get_class_work, view),
            "GetUsers": (users.get_users, view),
        }
        if request not in queries:
            return None
        query, *parts = queries[request]
        return query(*parts, getattr(local, request)(**fields))

    async def _take(self, step):
        if isinstance(step, Computation):
            return await compute_in_thread(step.function)
        await trio.lowlevel.checkpoint()
        if step.request not in self._encoded:
            self._encoded[step.request] = REPLIES.encode(self._reply(step.address, step.request))
        return REPLIES.decode(self._encoded[step.request])

    def _reply(self, address, request):
        match request:
            case requests.GetTotals():
                return self._totals
            case requests.ListMembers(domain="/"):
                entries = (
                    MemberEntry(self._node(rack, 1), "alive", f"/r{rack}", 1, NODES_PER_RACK)
                    for rack in range(1, RACKS + 1)
                )
                return MemberList(address, 1, tuple(entries))
            case requests.ListMembers():
                nodes = self._nodes_in(request.domain)
                entries = (MemberEntry(n, "dead" if n.name == "r7n3" else "alive") for n in nodes)
                return MemberList(address, 1, tuple(entries))
            case requests.GetSubtotals(domain="/"):
                totals, racks = self._part(request, NODES_PER_RACK), range(1, RACKS + 1)
                managers = {f"/r{rack}": self._node(rack, 1).address for rack in racks}
                parts = (Subtotal(r, NODES_PER_RACK, totals, to) for r, to in managers.items())
                return Subtotals(tuple(parts))
            case requests.GetSubtotals(by_node=False):
                totals = self._part(request, NODES_PER_RACK)
                return Subtotals((Subtotal(request.domain, NODES_PER_RACK, totals),))
            case requests.GetSubtotals():
                totals, nodes = self._part(request, 1), self._nodes_in(request.domain)
                return Subtotals(tuple(Subtotal(n.name, 1, totals) for n in nodes))
        return requests.NodeReply("[]")

    def _part(self, request, nodes):
        part = nodes / RACKS / NODES_PER_RACK
        loads = {name: (u * part, d * part, 1.0) for name, (u, d, _) in self._loads.items()}
        return shares._totals_within(request, [UsageReport(nodes * CPUS, loads)])

    def _nodes_in(self, rack):
        return [self._node(int(rack[2:]), n) for n in range(1, NODES_PER_RACK + 1)]

    def _node(self, rack, number):
        own = self.health.member.info
        address = own.address if (rack, number) == (1, 1) else f"10.1.{rack}.{number}:7440"
        return replace(
            own, name=f"r{rack}n{number}", address=address, location=f"/r{rack}", cpus=CPUS
        )
