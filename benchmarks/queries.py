"""Measures what `shares` and `explain` cost as the cluster grows: python -m benchmarks.queries

The real member code answers, in the simulator. The clock stands still, so no reports are counted.
"""

import statistics
import time

from benchmarks.common import print_header, print_row
from rackbank.hierarchy import events
from rackbank.hierarchy.wire.codec import REPLIES
from rackbank.hierarchy.wire.local import Explain, GetShares
from tests.simulated import Simulated, racks

REPEATS = 200


def cost(cluster: Simulated, request: GetShares | Explain) -> str:
    """The calls between members, the bytes of their replies, and the microseconds for a request."""
    members = {agent.host.address: agent.member for agent in cluster.members.agents.values()}
    client_member = members[cluster.hosts[cluster.seatless()[-1]].address]
    calls = sent_bytes = 0

    def answer(member, asked):
        nonlocal calls, sent_bytes
        effects = member.handle(cluster.now, events.RequestReceived(-1, asked))
        for effect in effects:
            if isinstance(effect, events.SendReply):
                return effect.reply
            if isinstance(effect, events.SendRequest):
                payload = REPLIES.encode(answer(members[effect.address], effect.request))
                calls, sent_bytes = calls + 1, sent_bytes + len(payload)
                effects += member.handle(
                    cluster.now, events.Completed(effect.id, REPLIES.decode(payload))
                )
        raise SystemExit("no answer")

    seconds = []
    for _ in range(REPEATS):
        began = time.process_time()
        assert answer(client_member, request).data
        seconds.append(time.process_time() - began)
    return (
        f"{calls / REPEATS:g}; {sent_bytes / REPEATS:.0f}; {statistics.median(seconds) * 1e6:.0f}"
    )


def main() -> None:
    print_header("nodes", "shares: calls; bytes; µs", "explain: calls; bytes; µs")
    for count, size in ((10, 10), (40, 25), (250, 40)):
        cluster = Simulated(racks(count, size), encrypted=False)
        cluster.run(10)
        for name in cluster.policy.leaves:
            cluster.demand(name, 8)
        cluster.run(3)
        print_row(f"{count * size:,}", cost(cluster, GetShares()), cost(cluster, Explain("c")))


if __name__ == "__main__":
    main()
