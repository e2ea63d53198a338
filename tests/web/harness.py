"""Runs the real HTTP service in a thread, in front of a simulated cluster or made-up data."""

import contextlib
import http.client
import json
import random
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import trio

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.access import HttpAccess
from rackbank.agents.web.server import HttpService
from rackbank.common.codec import Codec
from rackbank.common.errors import Failure
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.queries.shares import is_within
from rackbank.hierarchy.wire import local
from rackbank.scheduling import JOBS_ARE_OFF, LISTING_REQUESTS, STRANGER_ID
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.local_requests import USER_REQUESTS
from tests.scheduling.cluster import JobCluster
from tests.simulated import racks, settled

LOCAL_REQUESTS = Codec(local.LocalRequest)
ODD = '<script>window.ran=1<∕script><img src=x onerror="ran=1">\'\\&amp;'
"""The most awkward text that a part of a location may hold, for testing escaping."""


class SimulatedAgent:
    """Answers the service's requests from a simulated cluster, whose clock moves only then."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.asked = cluster, name, []
        self.health = AgentHealth(
            cluster.members.agents[name].member, {"forged": 1}, lambda: self.lease_table
        )
        self.error = self.lease_table = None

    def answer(self, request, **fields):
        if request in LISTING_REQUESTS:
            if not isinstance(self.cluster, JobCluster):
                raise Failure(JOBS_ARE_OFF)
            stranger, replies = User(STRANGER_ID, STRANGER_ID), []
            listing = USER_REQUESTS.validate(request, fields)
            self.cluster.schedulers.request(self.name, listing, replies.append, stranger)
            deadline = self.cluster.now + 120
            while not replies and self.cluster.now < deadline:  # So polls hardly move the clock.
                self.cluster.world.clock.run_until(self.cluster.now + 0.01)
            (reply,) = replies
        else:
            reply = self.cluster.ask(self.name, LOCAL_REQUESTS.validate(request, fields))
        if isinstance(reply, ErrorReply):
            raise reply.as_error()
        return reply.data | ({"asked": {"name": self.name}} if request == "GetStatus" else {})

    async def ask(self, request, /, **fields):
        self.asked.append(request)
        if self.error:
            raise self.error
        return self.answer(request, **fields)


class LargeCluster(SimulatedAgent):
    """10,000 nodes in 250 racks, and 320 classes. One rack is dead."""

    def __init__(self):
        teams = {f"team{t}": [f"team{t}/job{j}" for j in range(15)] for t in range(20)}
        names = [name for team, jobs in teams.items() for name in (team, *jobs)]
        policy = "".join(f'[classes."{name}"]\n' for name in names)
        super().__init__(settled(racks(1, 1), policy=policy), "r1n1")
        self.policy, rng = self.cluster.policy, random.Random(1)
        self.nodes = {
            f"/dc1/row{w}/r{r}": [f"w{w}r{r}n{n}" for n in range(1, 41)]
            for w in range(1, 11)
            for r in range(1, 26)
        }
        self.dead = "/dc1/row7/r3"
        self.usage = {
            rack: {name: rng.uniform(0, top) for name in rng.sample([*self.policy.leaves], 40)}
            for rack in self.nodes
            if rack != self.dead and (top := rng.uniform(20, 110))
        }

    def answer(self, request, **fields):
        real = super().answer(request, **fields | ({"of": "/"} if "of" in fields else {}))
        if request == "GetShares":
            leaves = {n: sum(u.get(n, 0) for u in self.usage.values()) for n in self.policy.leaves}
            usage = self.policy.roll_up(leaves)
            amounts = "target", "usage", "demand", "due", "recent_usage"
            classes = [
                each | dict.fromkeys(amounts, usage[each["name"]]) | {"state": "ok"}
                for each in real["classes"]
            ]
            return real | {"capacity": 2560 * len(self.usage), "classes": classes}
        if request == "GetBreakdown":
            unreached = [self.dead] if fields["of"] == "/" else []
            return real | {"rows": self._rows(**fields), "unreached": unreached}
        if request == "GetLoads":
            rows = self._rows(fields["by"], fields["of"])
            return {"rows": [_load_in(row, fields["service_class"]) for row in rows]}
        if request == "GetStatus":
            return real | self._status(real["members"][0])
        return real

    def _rows(self, by, of):
        size = 40 if by == "rack" else 1
        return [
            {"name": name, "location": rack, "members": size, "capacity": 64 * size}
            | {key: {k: v * size / 40 for k, v in usage.items()} for key in ("usage", "demand")}
            for rack, usage in self.usage.items()
            if of in ("/", rack)
            for name in ([rack] if by == "rack" else self.nodes[rack])
        ]

    def _status(self, like):
        members = [
            like | {"name": n, "location": rack, "state": "dead" if rack == self.dead else "alive"}
            for rack, names in self.nodes.items()
            for n in names
        ]
        seats = {rack: self.nodes[rack][0] for rack in self.usage}
        seats |= {f"/dc1/row{w}": f"w{w}r1n1" for w in range(1, 11)}
        seats |= dict.fromkeys(["/", "/dc1"], "w1r1n1")
        managers = [{"domain": d, "member": member, "term": 1} for d, member in seats.items()]
        return {"members": members, "managers": managers}


def _load_in(row, name):
    cpus = sum(each for leaf, each in row["usage"].items() if is_within(leaf, name))
    return row | {"usage": cpus, "demand": cpus, "busiest": []}


def service_for(source, token_file=None, history=None):
    access = HttpAccess("127.0.0.1:0", token_file)
    if history is None:
        source.folder = tempfile.TemporaryDirectory()
        history = Path(source.folder.name)
    return HttpService(access, Path("/nonexistent"), history, source.ask, source.health), access


def add_samples(service, source, samples=3):
    shares = source.answer("GetShares")
    for ago in range(samples, 0, -1):
        service.series.add(time.time() - 2 * ago, shares)


@contextlib.contextmanager
def running(service, access):
    """Serves in a thread. Yields the `port`, the `url`, and a function to `stop` early."""
    listener, scope, started = access.listen(), trio.CancelScope(), threading.Event()
    port, tokens = listener.getsockname()[1], []

    async def run():
        tokens.append(trio.lowlevel.current_trio_token())
        started.set()
        with listener, scope:
            await service.run(listener)

    def stop():
        if thread.is_alive():
            tokens[0].run_sync_soon(scope.cancel)
            thread.join(20)
        assert not thread.is_alive(), "the server didn't stop"
        assert scope.cancelled_caught, "the server had ended by itself"

    thread = threading.Thread(target=trio.run, args=[run], daemon=True)
    thread.start()
    started.wait()
    try:
        yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}/", stop=stop)
    finally:
        stop()


def fetch(port, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request(method, path, headers=headers)
        response = link.getresponse()
        text = response.read().decode()
    is_json = text and response.headers["content-type"] == "application/json"
    data = json.loads(text) if is_json else None
    return SimpleNamespace(status=response.status, headers=response.headers, text=text, data=data)
