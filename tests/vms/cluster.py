"""A simulated cluster with VMs. Its monitors fail any step at which a guest would run twice."""

import itertools
from dataclasses import replace

from rackbank.common.rpc import ErrorReply
from rackbank.scheduling import local_requests
from rackbank.scheduling.vms.messages import VmAction, VmSpec
from rackbank.sims.jobs.schedulers import USER
from tests.scheduling.cluster import G, JobCluster, Refused

ROOT = replace(USER, uid=0, name="root")


def on(node):
    return {"places": (node,), "strict": True}


class VmCluster(JobCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.monitors, self._tokens = self.schedulers.hypervisor, itertools.count()

    def begin(self, verb, name, *, via=None, user=USER, spec=(), **fields):
        """Starts a command, and returns a list to which its reply will be added."""

        def answered(reply):
            if isinstance(reply, ErrorReply) or "pending_at" not in reply.data:
                replies.append(reply if isinstance(reply, ErrorReply) else reply.data)
            else:
                self.schedulers.request(via, replace(request, is_repeat=True), answered, user)

        via, replies, token = via or self.via or self.running()[-1], [], str(next(self._tokens))
        action = VmAction("start" if verb == "create" else verb, **{"wait_s": 10} | fields)
        request = local_requests.OperateVm(token, False, name, action)
        if verb == "create":
            wanted = replace(VmSpec(name, "a", "/disk", "/vms", 1, G), **dict(spec))
            request = local_requests.CreateVm(token, False, wanted, action)
        self.schedulers.request(via, request, answered, user)
        return replies

    def outcome(self, replies):
        self.seconds_until(lambda: replies)
        if isinstance(replies[0], ErrorReply):
            raise Refused(replies[0].text)
        return replies[0]

    def do(self, verb, name, **fields):
        return self.outcome(self.begin(verb, name, **fields))

    def vms(self, via=None, user=USER):
        return {vm["name"]: vm for vm in self.request(local_requests.ListVms(), via, user)["vms"]}

    def step_until(self, condition):
        """Advances in tiny steps, to stop at a moment within a handover."""
        deadline = self.now + 60
        while not condition():
            assert self.now < deadline
            self.world.clock.run_until(self.now + 0.0002)

    def record(self, node, name):
        records = (stored.vm for stored in self.scheduler_hosts[node].disk.vms.values())
        return next((vm for vm in records if vm.name == name), None)

    def vm_leases(self):
        tables = (
            post.scheduler.lease_table for post in self.scheduler_hosts.values() if post.scheduler
        )
        return [lease for table in tables for lease in table.leases if lease.is_vm]

    def leftovers(self):
        records = [name for name, post in self.scheduler_hosts.items() if post.disk.vms]
        return [*records, *self.monitors.guests, *self.monitors.run_counts, *self.vm_leases()]
