"""Lease decisions a second, with 10,000 simulated nodes.

Every node runs the real member and scheduler, and every message is encoded and decoded. The root's
time is all that its scheduler does, with its part of the codec, by this machine's clock.
"""

import gc
import time

from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.local import LocalReply
from rackbank.scheduling import events
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.leases.messages import CreateLease, ResourceRequest
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.links import LINK_MESSAGES
from rackbank.scheduling.local_requests import SubmitJob
from rackbank.scheduling.resources import Resources
from rackbank.sims.cluster.members import MemberDriver
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.sims.cluster.world import MachineErrors, World
from rackbank.sims.jobs.schedulers import SchedulerDriver

ROWS, RACKS, NODES, CPUS = 10, 25, 40, 4
CLASSES, JOBS, TASKS = 20, 200, 400
G = 1 << 30


class Meter:
    """Times the root's scheduler, and counts the leases that it creates."""

    def __init__(self, scheduler) -> None:
        self.seconds, self.longest_s, self.decisions = 0.0, 0.0, 0
        self._handle, scheduler.handle = scheduler.handle, self.handle

    def handle(self, now, wall_s, event):
        arrived = event.messages if isinstance(event, events.MessagesReceived) else ()
        payloads = [LINK_MESSAGES.encode(message) for message in arrived]
        began = time.perf_counter()
        for payload in payloads:
            LINK_MESSAGES.decode(payload)
        effects = self._handle(now, wall_s, event)
        sent = [
            m for each in effects if isinstance(each, events.SendMessages) for m in each.messages
        ]
        for message in sent:
            LINK_MESSAGES.encode(message)
        taken_s = time.perf_counter() - began
        self.seconds, self.longest_s = self.seconds + taken_s, max(self.longest_s, taken_s)
        self.decisions += sum(isinstance(message, CreateLease) for message in sent)
        return effects


def measure() -> None:
    world = World(1, NetworkConditions(jitter_s=0.0001), MachineErrors())
    for index in range(ROWS * RACKS * NODES):
        world.add(f"n{index}", f"/w{index // (RACKS * NODES)}/r{index // NODES}", CPUS)
    policy = "".join(f"[classes.c{i}]\nshare = {i + 1}\n" for i in range(CLASSES))
    members = MemberDriver(world, policy + "[jobs]\nenabled = true\n", Timing())
    gc.disable()  # Or the root would be charged for searching 10,000 members' objects.
    for name in world.hosts:
        members.start(name)
    world.clock.run_until(3)
    schedulers = SchedulerDriver(world, members)
    world.clock.run_until(6)
    (root,) = members.managers_of("/")
    meter, ids, rng = Meter(schedulers.hosts[root].scheduler), [], world.rng("jobs")
    for index in range(JOBS):
        size = Resources(rng.choice([500, 1000, 2000]), rng.choice([1, 2, 6]) * G)
        places = (f"/w{(rack := rng.randrange(ROWS * RACKS)) // RACKS}/r{rack}",) * (index % 2)
        command = TaskCommand((b"sleep", b"%d" % rng.randint(2, 4)), {}, b"/")
        spec = JobSpec(
            "sleep", ResourceRequest(f"c{index % CLASSES}", size, places), command, TASKS
        )
        schedulers.request(f"n{index * len(world.hosts) // JOBS}", SubmitJob(spec), ids.append)
    began, began_at, peak = time.perf_counter(), world.clock.now, 0
    while peak == 0 or any(host.scheduler.job_server.masters for host in schedulers.hosts.values()):
        world.clock.run_until(world.clock.now + 1)
        peak = max(peak, sum(len(host.runners) for host in schedulers.hosts.values()))
    assert all(isinstance(each, LocalReply) for each in ids), ids
    finished = {
        job: replica.progress.succeeded
        for host in schedulers.hosts.values()
        for job, replica in host.scheduler.job_server.finished.items()
    }
    assert sum(finished.values()) == JOBS * TASKS
    print(
        f"{len(world.hosts):,} nodes, {JOBS} jobs of {TASKS} tasks in {CLASSES} classes; "
        f"{peak:,} leases at once; {world.clock.now - began_at:.0f} simulated s, in "
        f"{time.perf_counter() - began:.0f} s\n"
        f"the root: {meter.decisions:,} decisions in {meter.seconds:.2f} s, or "
        f"{meter.decisions / meter.seconds:,.0f} a second; "
        f"its longest step {meter.longest_s * 1e3:.0f} ms"
    )
