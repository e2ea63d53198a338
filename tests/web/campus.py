"""A simulated university cluster with something for every view of the page to show."""

import contextlib
import threading
import time

import trio

from rackbank.hierarchy.queries.users import QUERIES, ROWS, ProcessUse, UserWork
from rackbank.hierarchy.wire.requests import NodeReply
from rackbank.scheduling.leases.messages import User
from tests.scheduling.cluster import G, Program, need
from tests.simulated import racks
from tests.vms.cluster import VmCluster
from tests.web.harness import SimulatedAgent, add_samples, running, service_for

POLICY = """
[classes.bio]
share = 40
half_life = "7d"
[classes."bio/{user}"]
match = { groups = ["bio"] }
node_memory_max = "25%"

[classes.chem]
share = 30
[classes."chem/{user}"]
match = { groups = ["chem"] }
max = 3

[classes."chem/eve"]
max = 1
max_over = "7d"

[classes.k8s]
share = 25
[classes."k8s/{namespace}"]
match = { namespaces = ["team-*"] }

[classes.ci]
share = 5
"""
ANA = User(1001, 2001, (2001,), "ana", ("bio",))


class Campus(SimulatedAgent):
    """Ana and Di are short, since they crowd one node. Bo takes the rest, and Cy is capped.

    Hold `lock` to change the cluster while the service is running.
    """

    def __init__(self, layout=None, **options):
        cluster = VmCluster(layout or racks(2, 4), POLICY, **options)
        super().__init__(cluster, cluster.running()[1])
        self.lock, self.command = threading.RLock(), "python3"
        cluster.members.wall_offset_s = time.time() - cluster.now - 60
        cluster.members.answer_query = self._processes
        cluster.demand("bio/ana", 30, "r2n1")
        cluster.demand("bio/di", 30, "r2n1")
        cluster.demand("bio/bo", 8)
        cluster.demand("chem/cy", 4, "r1n[1-2]")
        cluster.demand("chem/eve", 2, "r1n3")
        cluster.demand("k8s/team-web", 1)
        cluster.sleep(10)

    def answer(self, request, **fields):
        with self.lock:
            return super().answer(request, **fields)

    def start_work(self):
        """Starts a job whose tasks 2 and 5 fail, a VM, a program with leases, and a long job."""
        cluster = self.cluster
        cluster.code_of = lambda start: start.task in (2, 5)
        self.failed_job = cluster.submit(need("bio"), tasks=8, seconds=1, user=ANA)
        cluster.finish(self.failed_job)
        cluster.code_of = lambda _: 0
        cluster.do("create", "notebook", user=ANA, spec={"service_class": "bio"})
        self.program = Program(cluster, need("ci"), 2, lifetime_s=86400)
        self.waiting_job = cluster.submit(need("ci", cpus=8), tasks=20, seconds=86400)
        cluster.sleep(10)
        return self

    def _processes(self, node, query):
        """Stands in for a node's /proc: one process for each class that has work there."""
        wanted = QUERIES.validate_json(query.text).classes
        rows = []
        for name, cpus in self.cluster.hosts[node].machine.demand().items():
            if cpus and (not wanted or any(f"{name}/".startswith(f"{each}/") for each in wanted)):
                user, used = name.rpartition("/")[2], min(cpus, 4.0)
                uid = int.from_bytes(user.encode()[-3:])
                commands = (ProcessUse(self.command, 4000 + len(rows), used, 2 * G),)
                programs = {self.command: (1, used)}
                rows.append(UserWork(uid, user, name, used, 2 * G, 1, commands, programs))
        return NodeReply(ROWS.dump_json(rows).decode())


@contextlib.contextmanager
def serving(source, token_file=None):
    """Runs the real service in front of a source, with a week of the present load as its past."""
    service, access = service_for(source, token_file)
    classes, now = source.answer("GetShares")["classes"], time.time()
    for since in (now - 3 * 86400, now - 5 * 3600, now - 1800):
        service.history.add(since, since + 1800, classes)
        trio.run(service.history.save)
    add_samples(service, source)
    with running(service, access) as server:
        yield server
