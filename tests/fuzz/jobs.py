"""What any local user may ask about jobs, leases and VMs, of a cluster that has one of each."""

import contextlib
from dataclasses import replace

import msgpack

from rackbank.common.codec import Malformed
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import local_requests
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.resources import Resources
from rackbank.scheduling.staging.inputs import TaskInput
from rackbank.scheduling.vms.messages import VmAction, VmSpec
from tests.fuzz.mutating import SEPARATOR
from tests.scheduling.cluster import G, Program, command, need
from tests.vms.cluster import VmCluster

NODES = "n1", "n2", "n3"


class BusyCluster(VmCluster):
    """It is the same each time, ids and all, so that examples can name what is in it."""

    def __init__(self):
        super().__init__({"/r1": "n1,n2", "/r2": "n3"})
        self.seconds_of = lambda command: 0.5
        self.inputs = (*self.archived(1), *self.registered(["n1 n2"]))
        self.running_job = self.submit(need(), 1000, parallel=1)
        self.master = Program(self, need(), 1)
        self.framework = Program(self, need(), 1, is_framework=True)
        self.do("create", "vm")


def job_request(data):
    """Each request is led by a byte that says which member gets it."""
    requests = []
    for chunk in data.split(SEPARATOR)[:4]:
        with contextlib.suppress(Malformed):
            requests.append((chunk[:1], local_requests.USER_REQUESTS.decode(chunk[1:])))
    if not requests:
        return
    cluster = BusyCluster()
    for lead, request in requests:
        cluster.schedulers.request(NODES[lead[0] % len(NODES)], request, _must_pack)
        cluster.sleep(1.5)
    for name in NODES:
        cluster.members.kill(name)
        cluster.members.start(name)
    cluster.sleep(4)
    assert cluster.running_job in [
        job["id"] for job in cluster.request(local_requests.ListJobs(99))["jobs"]
    ]
    cluster.vms()


def _must_pack(reply):
    if isinstance(reply, LocalReply):
        msgpack.packb(reply.data)


def job_requests():
    """Few fields are left at their defaults, since those aren't sent, and so aren't changed."""
    cluster = BusyCluster()
    job, master, framework = cluster.running_job, cluster.master, cluster.framework
    lease, offer = master.state["leases"][0], framework.state["offers"][0]["id"]
    task = command(1, time_limit_s=9.0)._replace(environment={b"A": b"b"}, is_watched=True)
    wanted, token, piece = need(places=("n1", "/r2"), strict=True), "0" * 16, Resources(500, G)
    block = TaskInput("hdfs://name/file", 9, "1", 9, ("n1",), False, ("n2",))
    plan = JobSpec("name", wanted, task, 4, 1, 2)
    design = VmSpec("new", "a", "/disk", "/vms", 1, G, 500, (), ((0, 22),), "/k", "/i", "quiet")
    order = VmAction("start", ("n2",), True, 1.0)
    requests = [
        local_requests.SubmitJob(plan),
        local_requests.SubmitJob(replace(plan, inputs=cluster.inputs, output="/out")),
        local_requests.SubmitJob(replace(plan, inputs=(block,))),
        local_requests.SubmitJob(JobSpec("gang", need(together=True), command(1), 2)),
        local_requests.ListJobs(5),
        local_requests.FollowJob(job, 0, True),
        local_requests.CancelJob(job),
        local_requests.OpenSession(token, 1, wanted, 2, 5.0),
        local_requests.OpenSession(framework.token, 2, wanted, 2, 5.0, True),
        local_requests.PollSession(master.token, 1),
        local_requests.UpdateSession(master.token, 2, {lease: (0, task)}, resizes={lease: piece}),
        local_requests.UpdateSession(master.token, kills={lease: 0}, releases=(lease,)),
        local_requests.UpdateSession(framework.token, choices={offer: ((piece, piece), 1.0)}),
        local_requests.CreateVm("1", False, design, order),
        *(
            local_requests.OperateVm(
                "2", False, "vm", replace(order, verb=verb, force=verb == "destroy")
            )
            for verb in ("pause", "suspend", "migrate", "shutdown", "destroy", "call")
        ),
        local_requests.ListVms("a"),
        local_requests.ReadConsole("vm", "0"),
    ]
    lead = bytes([NODES.index(cluster.running()[-1])])
    return [lead + local_requests.USER_REQUESTS.encode(each) for each in requests]
