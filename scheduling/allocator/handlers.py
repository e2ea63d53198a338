"""The root's handlers for requests from other members: admission, and look-ups in directories.

A new root knows nothing until the members have reported to it. While its answer could be wrong for
that reason, it replies `RetryLater`. `WarmUp` decides when that is over.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from rackbank.common.errors import BadInput, RackbankError, listed, quoted, suggestion
from rackbank.common.rpc import HandlerTable, error_reply
from rackbank.policy.classes import Policy
from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.bad_nodes import BadNodeList
from rackbank.scheduling.allocator.drf import lowest_max
from rackbank.scheduling.allocator.holders import list_sessions
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.allocator.requests import LeaseRequest, spec_matches
from rackbank.scheduling.departures import Departures
from rackbank.scheduling.directory_sync import SyncReceiver
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.jobs import messages as jobs
from rackbank.scheduling.jobs.directory import JobDirectory
from rackbank.scheduling.jobs.messages import AdmissionRequest, RetryLater
from rackbank.scheduling.jobs.repair import JobRepair
from rackbank.scheduling.leases.messages import JudgeFailure, NodeHeartbeat, ResourceRequest
from rackbank.scheduling.limits import LEASES_PER_NODE_MAX, REPLICAS
from rackbank.scheduling.links import PeerReply, RootRequest
from rackbank.scheduling.resources import MEMORY_MIN, Resources, format_bytes, format_cpus, total_of
from rackbank.scheduling.staging.catalog import FileCatalog
from rackbank.scheduling.staging.messages import FindFileSource
from rackbank.scheduling.vms import messages as vms
from rackbank.scheduling.vms.directory import VmDirectory

WARM_UP_HEARTBEATS = 3
"""The longest that the root waits for heartbeats from all the tree's members."""
SYNC_WAIT_HEARTBEATS = 18
"""The longest that a new root waits for whole syncs that have begun to arrive."""
JOIN_WAIT_HEARTBEATS = 10
"""The longest that joining members, or those that load their job service, can delay a refusal."""


class WarmUp:
    """Tracks whether the root has heard from enough members to trust its picture of the cluster."""

    def __init__(self, clock: SchedulerClock, member: MemberView, pool: NodePool) -> None:
        self._clock, self._member, self._pool = clock, member, pool
        self._began_at = self._complete_at = self._loaded_at = clock.now
        self._is_warm = False
        self._joins_received, self._joined_at, self._quiet_at = 0, clock.now, clock.now

    def tick(self) -> None:
        if self._has_heard_all():
            self._complete_at = self._clock.now
        if self._is_quiet():
            self._quiet_at = self._clock.now
        if self._have_all_loaded():
            self._loaded_at = self._clock.now

    def may_refuse(self) -> bool:
        """False while members are joining, since a new node may be just what a request needs."""
        is_quiet = self._is_quiet() or self._clock.has_passed(JOIN_WAIT_HEARTBEATS, self._quiet_at)
        return is_quiet and self.is_complete()

    def awaits_loading(self) -> bool:
        """Whether a member has joined lately, and has yet to say what it offers to jobs."""
        is_overdue = self._clock.has_passed(JOIN_WAIT_HEARTBEATS, self._loaded_at)
        return not (is_overdue or self._have_all_loaded())

    def is_complete(self) -> bool:
        """Whether every member has sent a heartbeat, or the rest have had long enough."""
        is_overdue = self._clock.has_passed(WARM_UP_HEARTBEATS, self._complete_at)
        return is_overdue or self._has_heard_all()

    def is_warm(self) -> bool:
        """Whether the allocator may hand out leases. Once true, this stays true."""
        if self._is_warm:
            return True
        # A new root's own count of members starts low, and is right after a round of reports.
        is_counted = self._clock.now - self._began_at >= self._clock.heartbeat_s
        is_cold_start = self._member.root_term <= 1
        self._is_warm = (is_counted or is_cold_start) and self.is_complete()
        return self._is_warm

    def has_synced(self, sync: SyncReceiver, serial_in: Callable[[NodeHeartbeat], int]) -> bool:
        """Whether a directory has every member's records.

        A new root waits for them, and so does one that members are joining, as after a partition.
        """
        age = (self._clock.now - self._began_at) / self._clock.heartbeat_s
        is_missing = (
            serial_in(node.heartbeat) and not sync.is_complete(node.name)
            for node in (self._pool.nodes.values() if age < SYNC_WAIT_HEARTBEATS else ())
            if age < 2 * WARM_UP_HEARTBEATS or (sync.serial_of(node.name) and not node.is_silent)
        )
        return self.is_warm() and self.may_refuse() and not any(is_missing)

    def _is_quiet(self) -> bool:
        """Whether nobody has asked to join lately. A new member is counted only a round later."""
        clock = self._clock
        if self._member.joins_received != self._joins_received:
            self._joins_received, self._joined_at = self._member.joins_received, clock.now
        return clock.now - self._joined_at >= clock.heartbeat_s

    def _has_heard_all(self) -> bool:
        return 0 < self._member.cluster_members <= len(self._pool.nodes)

    def _have_all_loaded(self) -> bool:
        """A dead node stays in the pool for a while, and must not stand in for a new one."""
        nodes = self._pool.nodes.values()
        return self._member.cluster_members <= sum(not node.is_silent for node in nodes)


def admit_request(pool: NodePool, policy: Policy, request: AdmissionRequest) -> ResourceRequest:
    """Refuses a request that can never be met, or returns it with the default size filled in.

    Nodes that are down or drained count, since they may come back.
    """
    resources, count, name = request.resources, request.count, request.resources.service_class
    sizes = _node_capacities(pool, resources, request.user.uid)
    whole = total_of(spec.capacity.times(nodes) for spec, nodes in pool.all_specs.items())
    allowed, capped = lowest_max(policy, name, whole)
    size = _with_defaults(resources.size, sizes, min(request.default_millicores, allowed))
    slots = sum(n * min(size.count_in(each), LEASES_PER_NODE_MAX) for each, n in sizes.items())
    asked, noun = _as_asked(resources.size, resources.size), "tasks" if request.is_job else "leases"
    if not slots:
        nearest = _as_asked(min(sizes, key=size.dominant_share), resources.size)
        raise BadInput(
            f"no node can ever hold {asked}; the nearest has {nearest}, so ask for less"
            if asked
            else f"no node has enough memory for {noun}"
        )
    at_once = count if resources.together else 1
    if slots < at_once:
        raise BadInput(
            f"{count:,} {noun}{asked and ' of '}{asked} can never run together, as the nodes hold "
            f"{slots:,}; ask for fewer, or for smaller ones"
        )
    if at_once * size.millicores > allowed:
        cpus = format_cpus(size.millicores) if resources.size.millicores else ""
        wanted = f"{count:,} {noun}{cpus and ' of '}{cpus} at once" if at_once > 1 else cpus
        raise BadInput(
            f"a max holds class {quoted(capped)} to {format_cpus(int(allowed))}, so it can never "
            + (f"have {wanted}; ask for less" if wanted else f"have {noun}")
        )
    return replace(resources, size=size)


def _as_asked(size: Resources, asked: Resources) -> str:
    """A size in words, without the amounts that the user left to their defaults."""
    texts = format_cpus(size.millicores), format_bytes(size.memory)
    return " and ".join(text for text, amount in zip(texts, asked, strict=True) if amount)


def _node_capacities(pool: NodePool, resources: ResourceRequest, uid: int) -> dict[Resources, int]:
    """Counts the nodes that could serve a request, by capacity, and refuses it if none could."""
    for place in resources.places:
        if not pool.in_place(place):
            racks = [each for each in pool.by_domain if each.endswith(f"/{place}")]
            known = pool.by_domain if place.startswith("/") else racks or pool.nodes
            raise BadInput(f"the cluster has no {quoted(place)}; {suggestion(place, known)}")
    counts = pool.all_specs
    if resources.strict:
        counts = Counter(node.spec for node in pool.named_nodes(resources))
    specs = [each for each in counts if min(each.capacity) > 0]
    where = f" in {listed(resources.places)}" if resources.strict else ""
    if not specs:
        raise BadInput(f"no member{where} has CPUs to lease; name others, or start a node")
    if not any(spec_matches(each, (), uid) for each in specs):
        raise BadInput(f"no agent{where} runs as root or as you, so none can start your tasks")
    sizes = Counter[Resources]()
    for each in specs:
        if spec_matches(each, resources.labels, uid):
            sizes[each.capacity] += counts[each]
    if not sizes:
        known_labels = sorted({label for each in specs for label in each.labels})
        remedy = f"there are {listed(known_labels)}" if known_labels else "no node has any"
        raise BadInput(f"no node{where} is labelled {' and '.join(resources.labels)}; {remedy}")
    return sizes


def _with_defaults(asked: Resources, sizes: Collection[Resources], default: float) -> Resources:
    """Fills in `default` millicores, and the least memory that any node has for that much CPU."""
    if min(asked) < 0 or 0 < asked.memory < MEMORY_MIN:
        raise BadInput(f"a lease needs {format_bytes(MEMORY_MIN)} of memory or more")
    largest = max(each.millicores for each in sizes)
    # A default must not rule out the nodes that have the memory that was asked for.
    largest = max((e.millicores for e in sizes if e.memory >= asked.memory), default=largest)
    millicores = asked.millicores or max(1, int(min(default, largest)))
    parts = [e.memory * millicores // e.millicores for e in sizes if e.millicores >= millicores]
    return Resources(millicores, asked.memory or max(MEMORY_MIN, min(parts, default=0) >> 20 << 20))


@dataclass(eq=False)
class RootHandlers:
    """Answers each `RootRequest`."""

    clock: SchedulerClock
    member: MemberView
    permissions: AccessControl
    pool: NodePool
    requests: Mapping[str, LeaseRequest]
    warm_up: WarmUp
    catalog: FileCatalog
    job_directory: JobDirectory
    vm_directory: VmDirectory
    job_repair: JobRepair
    departures: Departures
    bad_nodes: BadNodeList

    def answer(self, request: RootRequest) -> PeerReply:
        reply: PeerReply = _HANDLERS.call(request, self)
        return reply

    def admit(self, request: AdmissionRequest) -> PeerReply:
        if not self.warm_up.is_warm():
            return RetryLater()
        user, replicas = request.user, {}
        try:
            leaf = self.permissions.check(user, request.resources.service_class)
            request = replace(request, resources=replace(request.resources, service_class=leaf))
            resources = admit_request(self.pool, self.member.policy, request)
            if request.is_job:
                replicas = self.job_directory.choose_replicas(user.uid, self._unfit(request))
        except RackbankError as error:
            may_refuse = self.warm_up.may_refuse() and not self.warm_up.awaits_loading()
            return error_reply(error) if may_refuse else RetryLater()
        if request.is_job and len(replicas) < REPLICAS and not self.warm_up.is_complete():
            return RetryLater()
        return jobs.AdmissionReply(resources, replicas)

    def find_jobs(self, request: jobs.FindJobs) -> PeerReply:
        directory = self.job_directory
        if request.job and request.job in directory.entries:
            return directory.find(request)
        has_synced = self.warm_up.has_synced(directory.sync, lambda h: h.job_sync_serial)
        if has_synced and not (request.job and directory.syncing()):
            is_plain = not (request.job or request.failed or request.cursor)
            requests = self.requests.values() if is_plain else ()
            sessions = list_sessions(requests, request, self.clock.now, self.clock.wall_s)
            return replace(directory.find(request), sessions=sessions)
        return RetryLater()

    def judge_failure(self, failure: JudgeFailure) -> PeerReply:
        request = self.requests.get(failure.owner) if self.warm_up.is_warm() else None
        return self.bad_nodes.judge(request, failure) if request else RetryLater()

    def find_file_source(self, request: FindFileSource) -> PeerReply:
        return self.catalog.find_sources(request) if self.warm_up.is_warm() else RetryLater()

    def find_vms(self, request: vms.FindVms) -> PeerReply:
        return self.vm_directory.find(request) if self._knows_all_vms() else RetryLater()

    def register_vm(self, request: vms.RegisterVm) -> PeerReply:
        lacks_replicas = len(self.pool.nodes) < REPLICAS and not self.warm_up.is_complete()
        if not self._knows_all_vms() or lacks_replicas:
            return RetryLater()
        try:
            return vms.VmRegistered(self.vm_directory.register(request))
        except RackbankError as error:
            return error_reply(error)

    def _unfit(self, request: AdmissionRequest) -> tuple[str, ...]:
        """The members that can't store a job."""
        nodes = self.pool.node_list if request.is_extended else ()
        return *request.avoid, *(node.name for node in nodes if node.is_release_0_5)

    def review_replicas(self, request: jobs.ReviewReplicas) -> PeerReply:
        names, job_sync = frozenset(request.names), self.job_directory.sync
        knows_all_jobs = self.warm_up.has_synced(job_sync, lambda h: h.job_sync_serial)
        if not (knows_all_jobs and self._knows_all_vms()) or self.job_directory.syncing():
            return RetryLater()
        self.departures.forget(request.names if request.forget else (), request.stopped)
        for name in names if request.forget else ():
            self.job_directory.on_sync(jobs.JobSync(name, 0, whole=True))
            self.vm_directory.on_sync(vms.VmSync(name, 0, whole=True))
        kinds = ("job", self.job_repair), ("VM", self.vm_directory)
        return jobs.ReplicaReview(
            sum(each.unsettled(names) for _, each in kinds),
            tuple(f"{kind} {name}" for kind, each in kinds for name in each.only_on(names)),
            tuple(f"{kind} {name}" for kind, each in kinds for name in each.stranded(names)),
        )

    def _knows_all_vms(self) -> bool:
        return self.warm_up.has_synced(self.vm_directory.sync, lambda h: h.vm_sync_serial)


_HANDLERS = HandlerTable[PeerReply](
    RootRequest,
    {
        AdmissionRequest: RootHandlers.admit,
        jobs.RequestElection: lambda root, request: root.job_directory.permit_election(request),
        jobs.FindJobs: RootHandlers.find_jobs,
        JudgeFailure: RootHandlers.judge_failure,
        FindFileSource: RootHandlers.find_file_source,
        jobs.ReviewReplicas: RootHandlers.review_replicas,
        vms.FindVms: RootHandlers.find_vms,
        vms.RegisterVm: RootHandlers.register_vm,
    },
)
