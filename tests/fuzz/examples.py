"""Valid inputs for the fuzzer to start from: what a cluster really says and stores."""

import tempfile
from pathlib import Path

from rackbank.hierarchy.wire import messages, requests
from rackbank.hierarchy.wire.codec import DATAGRAMS, REPLIES, REQUESTS
from tests.formats.frozen import unpack_frozen
from tests.fuzz.jobs import job_requests
from tests.fuzz.targets import LAYOUT, POLICY, STATE_FILES
from tests.policy.samples import FILES
from tests.simulated import Simulated


def traffic():
    """One datagram of each kind between each two members, and likewise of exchanges."""
    cluster = Simulated(LAYOUT, POLICY, encrypted=False, start=False)
    transport, datagrams, frames = cluster.members.transport, {}, {}
    places = {host.address: place for place, host in enumerate(cluster.hosts.values())}
    send, call = transport.send, transport.call

    def note(found, agent, address, message, codec):
        lead = bytes([places[address] + 4 * places[agent.host.address]])
        found[lead, type(message)] = lead + codec.encode(message)

    transport.send = lambda *given: (note(datagrams, *given, DATAGRAMS), send(*given))
    transport.call = lambda agent, ask: (
        note(frames, agent, ask.address, ask.request, REQUESTS),
        call(agent, ask),
    )
    cluster.demand("a", 8)
    for step in (
        lambda: [cluster.members.start(name) for name in cluster.hosts],
        lambda: cluster.publish("d", "policy", 2, POLICY + "#"),
        lambda: cluster.cut(["c"], ["a"]),
        lambda: cluster.partition(["a", "d"]),
        cluster.heal,
        lambda: cluster.members.stop("a"),
    ):
        step()
        cluster.run(12)
    address = cluster.hosts["b"].address
    rare = [messages.NameConflict("a", address, 1.0), messages.SiblingList((address,))]
    rare += [messages.StaleTerm("/", 9), messages.NameTaken(address), messages.Ping(1)]
    asked = [requests.ListMembers("/"), requests.FetchDocuments((1,)), requests.GetTotals()]
    asked += [
        requests.ForgetChildren("/", ("a",), ("/r1",)),
        requests.ValidateDocument("policy", POLICY),
    ]
    asked += [
        requests.ListInventory("/", 0, 9),
        requests.ListInventory(),
        requests.MeasureRtt((address,)),
    ]
    asked += [requests.InventorySummary(address, 1, bytes(8)), requests.DropGuest("vm", 1)]
    return {
        "datagram": [*datagrams.values(), *(b"\4" + DATAGRAMS.encode(each) for each in rare)],
        "stream": [
            *frames.values(),
            *(b"\0" + REQUESTS.encode(each) for each in asked),
            *(b"\x1c" + REPLIES.encode(cluster.ask(cluster.manager("/"), each)) for each in asked),
        ],
    }


def files():
    with tempfile.TemporaryDirectory() as folder:
        unpack_frozen("format-1-rotated.json", path := Path(folder))
        patterns = [name.partition("-9-")[0] + "*" for name in STATE_FILES]
        return [bytes([i]) + next(path.glob(each)).read_bytes() for i, each in enumerate(patterns)]


def examples():
    foreign = [*map(str.encode, FILES.values())]
    return traffic() | {
        "state_file": files(),
        "foreign_policy": foreign,
        "job_request": job_requests(),
    }
