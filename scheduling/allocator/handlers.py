"""Whether the root has heard enough to act. Until then, its picture may lack leases or members.

Refuses a request that can never be met, and fills in the size of one that can.

The root's answers to questions. It says `RetryLater` while it may have yet to hear the truth.
"""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from rackbank.common.errors import BadInput, RackbankError, listed, quoted, suggestion
from rackbank.common.rpc import error_reply
from rackbank.policy.classes import Policy
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.drf import cpu_headroom
from rackbank.scheduling.allocator.node_selection import named_nodes
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import spec_matches
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs import messages as jobs_messages
from rackbank.scheduling.jobs.directory import JobDirectory
from rackbank.scheduling.jobs.messages import AdmissionRequest
from rackbank.scheduling.leases.messages import ResourceRequest
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX, REPLICAS
from rackbank.scheduling.links import PeerReply, RootRequest
from rackbank.scheduling.resources import (
    MEMORY_MIN,
    NO_RESOURCES,
    Resources,
    format_bytes,
    format_cpus,
)
from rackbank.scheduling.staging.catalog import FileCatalog
from rackbank.scheduling.staging.messages import FindFileSource
from rackbank.scheduling.vms.directory import VmDirectory
from rackbank.scheduling.vms.messages import FindVms, RegisterVm, VmRegistered

WARM_UP_HEARTBEATS = 3
"""The longest that it waits to hear from all the tree's members."""
JOIN_WAIT_HEARTBEATS = 10
"""The longest that a stream of requests to join puts refusals off."""


class WarmUp:
    def __init__(self, clock: SchedulerClock, member: MemberView, pool: NodePool) -> None:
        self._clock, self._member, self._pool = clock, member, pool
        self._began_at = self._complete_at = clock.now
        self._is_settled = False
        self._joins_heard, self._joined_at, self._quiet_at = 0, clock.now, clock.now

    def tick(self) -> None:
        if self._has_heard_all():
            self._complete_at = self._clock.now
        if self._is_quiet():
            self._quiet_at = self._clock.now

    def may_refuse(self) -> bool:
        """A newcomer may be just what is asked for, and is counted only a round after it joins."""
        waited_s = self._clock.now - self._quiet_at
        is_quiet = self._is_quiet() or waited_s > JOIN_WAIT_HEARTBEATS * self._clock.heartbeat_s
        return is_quiet and self.is_complete()

    def is_complete(self) -> bool:
        """Whether no member is still to be heard from, or none is worth waiting for."""
        waited_s = self._clock.now - self._complete_at
        return self._has_heard_all() or waited_s > WARM_UP_HEARTBEATS * self._clock.heartbeat_s

    def is_warm(self) -> bool:
        """Once it is, it stays so, whoever joins later."""
        if self._is_settled:
            return True
        # A new root's own count of members starts low, and is right after a round of reports.
        is_counted = self._clock.now - self._began_at >= self._clock.heartbeat_s
        is_cold_start = self._member.root_term <= 1
        self._is_settled = (is_counted or is_cold_start) and self.is_complete()
        return self._is_settled

    def nodes_to_wait_for(self) -> Iterable[PoolNode]:
        """For their lists of jobs and VMs. Only a new root waits."""
        is_new = self._clock.now - self._began_at < 2 * WARM_UP_HEARTBEATS * self._clock.heartbeat_s
        return self._pool.nodes.values() if is_new else ()

    def _is_quiet(self) -> bool:
        clock = self._clock
        if self._member.joins_received != self._joins_heard:
            self._joins_heard, self._joined_at = self._member.joins_received, clock.now
        return clock.now - self._joined_at >= clock.heartbeat_s

    def _has_heard_all(self) -> bool:
        return 0 < self._member.cluster_members <= len(self._pool.nodes)


def admit_request(pool: NodePool, policy: Policy, admit: AdmissionRequest) -> ResourceRequest:
    """Nodes that are down or drained count, since they may come back."""
    need, count = admit.resources, admit.count
    sizes = _node_capacities(pool, need, admit.user.uid)
    whole = NO_RESOURCES
    for supply, nodes in pool.all_specs.items():
        whole = whole.plus(supply.capacity.times(nodes))
    allowed = cpu_headroom(policy, need.service_class, whole, {})
    size = _with_defaults(need.size, sizes, min(admit.default_millicores, allowed))
    slots = sum(n * min(size.count_in(each), LEASES_PER_NODE_MAX) for each, n in sizes.items())
    if not slots:
        largest = min(sizes, key=size.dominant_share)
        raise BadInput(f"no node can ever hold {size}; the nearest has {largest}, so ask for less")
    at_once = count if need.together else 1
    if slots < at_once:
        raise BadInput(
            f"{count:,} leases of {size} can never run together, as the nodes hold {slots:,}; "
            "ask for fewer, or for smaller ones"
        )
    if at_once * size.millicores > allowed:
        raise BadInput(
            f"a max holds class {quoted(need.service_class)} to {format_cpus(int(allowed))}, so "
            f"it can never have {format_cpus(at_once * size.millicores)} at once; ask for less"
        )
    return replace(need, size=size)


def _node_capacities(pool: NodePool, need: ResourceRequest, uid: int) -> dict[Resources, int]:
    """How many nodes of each size could serve it."""
    for place in need.places:
        if not pool.in_place(place):
            racks = [each for each in pool.by_domain if each.endswith(f"/{place}")]
            known = pool.by_domain if place.startswith("/") else racks or pool.nodes
            raise BadInput(f"the cluster has no {quoted(place)}; {suggestion(place, known)}")
    counts = pool.all_specs
    if need.strict:
        counts = Counter(node.heartbeat.spec for node in named_nodes(pool, need))
    supplies = [each for each in counts if min(each.capacity) > 0]
    where = f" in {listed(need.places)}" if need.strict else ""
    if not supplies:
        raise BadInput(f"no member{where} has CPUs to lease; name others, or start a node")
    if not any(spec_matches(each, (), uid) for each in supplies):
        raise BadInput(f"no agent{where} runs as root or as you, so none can start your tasks")
    sizes: dict[Resources, int] = {}
    for each in supplies:
        if spec_matches(each, need.labels, uid):
            sizes[each.capacity] = sizes.get(each.capacity, 0) + counts[each]
    if not sizes:
        known_labels = sorted({label for each in supplies for label in each.labels})
        remedy = f"there are {listed(known_labels)}" if known_labels else "no node has any"
        raise BadInput(f"no node{where} is labelled {' and '.join(need.labels)}; {remedy}")
    return sizes


def _with_defaults(asked: Resources, sizes: dict[Resources, int], usual: float) -> Resources:
    """The usual CPUs, and as great a part of the memory on the node that has the least."""
    if min(asked) < 0 or 0 < asked.memory < MEMORY_MIN:
        raise BadInput(f"a lease needs {format_bytes(MEMORY_MIN)} of memory or more")
    largest = max(each.millicores for each in sizes)
    millicores = asked.millicores or max(1, int(min(usual, largest)))
    parts = [e.memory * millicores // e.millicores for e in sizes if e.millicores >= millicores]
    return Resources(millicores, asked.memory or max(MEMORY_MIN, min(parts, default=0) >> 20 << 20))


class RootHandlers:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        pool: NodePool,
        settling: WarmUp,
        catalogue: FileCatalog,
    ) -> None:
        self._member, self._permissions, self._pool = member, permissions, pool
        self._settling, self._catalogue = settling, catalogue
        self.job_directory = JobDirectory(clock, rng, pool)
        self.vm_directory = VmDirectory(clock, outbox, rng, pool)

    def answer(self, question: RootRequest) -> PeerReply:
        if isinstance(question, FindFileSource):
            return (
                self._catalogue.find_sources(question)
                if self._settling.is_warm()
                else jobs_messages.RetryLater()
            )
        if isinstance(question, RegisterVm | FindVms):
            return (
                self._look_up(question) if self._has_all_censuses() else jobs_messages.RetryLater()
            )
        if isinstance(question, jobs_messages.RequestElection):
            return self.job_directory.permit_election(question)
        if isinstance(question, jobs_messages.FindJobs):
            found = self.job_directory.find(question)
            is_sure = (found and question.job) or self._has_all_listings()
            return jobs_messages.JobsFound(found) if is_sure else jobs_messages.RetryLater()
        return self._admit(question) if self._settling.is_warm() else jobs_messages.RetryLater()

    def _admit(self, admit: jobs_messages.AdmissionRequest) -> PeerReply:
        user = admit.user
        try:
            self._permissions.check(user, admit.resources.service_class)
            need = admit_request(self._pool, self._member.policy, admit)
            holders = (
                self.job_directory.choose_replicas(user.uid, admit.avoid) if admit.is_job else {}
            )
        except RackbankError as error:
            return error_reply(error) if self._settling.may_refuse() else jobs_messages.RetryLater()
        if admit.is_job and len(holders) < REPLICAS and not self._settling.is_complete():
            return jobs_messages.RetryLater()
        return jobs_messages.AdmissionReply(need, holders)

    def _look_up(self, question: RegisterVm | FindVms) -> PeerReply:
        if isinstance(question, FindVms):
            return self.vm_directory.find(question)
        if len(self._pool.nodes) < REPLICAS and not self._settling.is_complete():
            return jobs_messages.RetryLater()
        try:
            return VmRegistered(self.vm_directory.register(question))
        except RackbankError as error:
            return error_reply(error)

    def _has_all_listings(self) -> bool:
        sync, nodes = self.job_directory.sync, self._settling.nodes_to_wait_for()
        return self._settling.is_warm() and all(
            sync.serial_of(n.name) or not n.heartbeat.job_sync_serial for n in nodes
        )

    def _has_all_censuses(self) -> bool:
        sync, nodes = self.vm_directory.sync, self._settling.nodes_to_wait_for()
        return self._settling.is_warm() and all(
            sync.serial_of(n.name) or not n.heartbeat.vm_sync_serial for n in nodes
        )
