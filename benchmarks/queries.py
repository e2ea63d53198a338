"""Measures what `shares` and `explain` cost as the cluster grows: python -m benchmarks.queries

The real member code answers, in the simulator. The clock stands still, so no reports are counted.
With many instances, it times what runs on the members' loops apart from what runs in a thread.
"""

import gc
import statistics
import time
from dataclasses import dataclass

from benchmarks.common import print_header, print_row
from rackbank.banking.reports import UsageReport
from rackbank.hierarchy import events
from rackbank.hierarchy.wire.codec import REPLIES
from rackbank.hierarchy.wire.local import Explain, GetShares, GetStatus
from tests.simulated import Simulated, racks

REPEATS = 200


@dataclass
class Cost:
    """What one request has cost the members."""

    calls: int = 0
    sent_bytes: int = 0
    aside_s: float = 0.0
    loop_s: float = 0.0


def cost(cluster: Simulated, request: GetShares | Explain | GetStatus) -> Cost:
    members = {agent.host.address: agent.member for agent in cluster.members.agents.values()}
    spent = Cost()

    def answer(member, asked):
        effects = member.handle(cluster.now, events.RequestReceived(-1, asked))
        for effect in effects:
            if isinstance(effect, events.SendReply):
                return effect.reply
            if isinstance(effect, events.SendRequest):
                payload = REPLIES.encode(answer(members[effect.address], effect.request))
                spent.calls, spent.sent_bytes = spent.calls + 1, spent.sent_bytes + len(payload)
                reply = REPLIES.decode(payload)
            elif isinstance(effect, events.Compute):
                began = time.process_time()
                reply = effect.function()
                spent.aside_s += time.process_time() - began
            else:
                continue
            effects += member.handle(cluster.now, events.Completed(effect.id, reply))
        raise SystemExit("no answer")

    began = time.process_time()
    assert answer(members[cluster.hosts[cluster.seatless()[-1]].address], request).data
    spent.loop_s = time.process_time() - began - spent.aside_s
    return spent


def median_cost(cluster: Simulated, request: GetShares | Explain) -> str:
    costs = [cost(cluster, request) for _ in range(REPEATS)]
    seconds = statistics.median(each.loop_s for each in costs)
    return f"{costs[-1].calls}; {costs[-1].sent_bytes}; {seconds * 1e6:.0f}"


def measure_instances(count: int) -> None:
    """The root is given a made-up report. Each request is the first of its period."""
    policy = 'half_life = "7d"\n[classes."{user}"]\nmax = 50\nmax_over = "1h"\n'
    cluster = Simulated(racks(1, 10), policy=policy, encrypted=False)
    cluster.run(10)
    root = cluster.members.agents[cluster.manager("/")].member.seats["/"]
    root.total = UsageReport(count, {f"u{user}": (1.0, 2.0, 1.0) for user in range(count)})
    print_header(f"{count:,} busy instances", "on the loops, ms", "in a thread, ms")
    requests = {
        "shares": GetShares(),
        "explain": Explain("u1"),
        "explain, of an idle instance": Explain("idle"),
        "status": GetStatus(),
    }
    for name, request in requests.items():
        root.budget_controller.allocate(cluster.policy, root.total)
        gc.collect()
        gc.freeze()  # An agent's collections don't scan a simulated cluster.
        spent = cost(cluster, request)
        print_row(name, f"{spent.loop_s * 1000:.0f}", f"{spent.aside_s * 1000:.0f}")


def main() -> None:
    print_header("nodes", "shares: calls; bytes; µs", "explain: calls; bytes; µs")
    for count, size in ((10, 10), (40, 25), (250, 40)):
        cluster = Simulated(racks(count, size), encrypted=False)
        cluster.run(10)
        for name in cluster.policy.leaves:
            cluster.demand(name, 8)
        cluster.run(3)
        costs = (median_cost(cluster, request) for request in (GetShares(), Explain("c")))
        print_row(f"{count * size:,}", *costs)
    measure_instances(10_000)


if __name__ == "__main__":
    main()
