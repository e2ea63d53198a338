"""Builds an agent from its options and folders, runs it until a signal, and cleans up.

`_run` has the steps in order. The rest chooses the enforcer, and has the small background tasks
that resolve seeds, trim memory and notify systemd.
"""

import contextlib
import ctypes
import gc
import math
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from rackbank import __version__
from rackbank.agents.adoption.agents_slice import keep_slice_weight, runs_in_slice
from rackbank.agents.adoption.enforcer import AdoptingEnforcer
from rackbank.agents.adoption.plan import AdoptionPlanHandler
from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.adoption.settings import ReleaseMarker, restore_all
from rackbank.agents.adoption.subtree import AdoptedSubtree, NodeResources, log_cgroup_error
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.adoption.workloads import pod_watch
from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer
from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.cgroups.home import HomeCgroup, home_name, leave_home, open_home, plan_home
from rackbank.agents.cleanup import CleanupProcess
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.daemon.driver import Daemon
from rackbank.agents.daemon.memory import guard_memory
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.descriptors import raise_limit, retry_on_emfile
from rackbank.agents.directory import directory
from rackbank.agents.folders import DEV_PLAN, socket_folders
from rackbank.agents.history.service import HistoryService
from rackbank.agents.jobs.loader import JobServiceLoader
from rackbank.agents.logs import log
from rackbank.agents.network.addresses import choose_address, is_numeric, resolve_seeds
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.faults import NetworkFaults
from rackbank.agents.network.local_server import LocalServer
from rackbank.agents.state_folder import HISTORY, USERS, StateFolder
from rackbank.common.errors import BadInput, Failure, RackbankError
from rackbank.hierarchy import events
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.matching import has_match_rules, is_pods_root
from rackbank.topology.location import DEFAULT_LOCATION

RESOLVE_S = 30.0
RESOLVE_RETRY_S = 3.0
"""Used in place of `RESOLVE_S` while some seed's name doesn't resolve."""
TRIM_S = 5.0
_PINGS_PER_DEADLINE = 3


def run_agent(options: AgentOptions) -> None:
    """Runs an agent until SIGTERM, SIGINT or SIGHUP."""
    find_seeds = None
    if options.chart:
        from rackbank.agents.kubernetes.daemon_set import DaemonSetMember

        in_pod = DaemonSetMember(options)
        options, find_seeds = in_pod.prepare(), in_pod.seeds
    try:
        trio.run(_run, options, find_seeds)
    except ExceptionGroup as group:  # The job service reads its files inside the nursery.
        if isinstance(error := group.exceptions[0], RackbankError):
            raise error from None
        raise


async def _run(options: AgentOptions, find_seeds: Callable[[], list[str]] | None) -> None:
    notifier = SystemdNotifier()
    # Signals are caught before anything is created, so that everything created is cleaned up.
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        contextlib.ExitStack() as cleanup,
    ):
        folder = ClusterFolder.open(options.cluster)
        config, key, documents = folder.configuration, folder.cluster_key(), folder.load_documents()
        seeds = (*options.join, *config.seeds)
        address = choose_address(options.address, seeds, options.port or config.port)
        location = _location(options, address)
        for flag, path in (("--cgroup", options.cgroup), ("--adopt-under", options.adopt_under)):
            if path and not find_cgroup(path=path).exists():
                raise BadInput(f"{flag}: there is no cgroup {path}; make it, or name another")
        serve_http = _open_http(options, cleanup)
        state = StateFolder(options.state, config.id)
        state.load_documents(documents)
        directory.load(state.path / USERS)
        cleanup.callback(directory.save, state.path / USERS)
        is_dev = (folder.path / DEV_PLAN).exists()
        faults = NetworkFaults(folder.path, address) if is_dev else None
        endpoint = Endpoint(address, key, documents.keyring, faults)
        local = LocalServer(socket_folders(options.cluster), options.name)
        cleanup.callback(local.close)
        state.record.name = options.name
        cleanup_process = CleanupProcess(
            state.path,
            folder.path,
            config.period,
            in_pod=bool(options.chart),
            limits_node=options.cpus is not None and not is_dev,
        )
        enforcer, adoption_plans = open_enforcer(options, state, documents, cleanup_process)
        if enforcer:
            cleanup.callback(enforcer.close)
        cleanup.callback(cleanup_process.close)
        state.save_record()
        cleanup.callback(state.save_record)

        cpus = enforcer.cpus if enforcer else 0.0
        process = state.record.incarnation, options.manager_only, os.getpid(), __version__
        info = MemberInfo(options.name, address, location, cpus, *process)
        log.info("started", name=info.name, address=address, location=location, cpus=cpus)
        resolver = _SeedResolver(seeds, config.port, address, find_seeds)
        saved = (
            state.saved_state(),
            state.load_inventory(),
            state.load_events(),
            state.load_ledger(),
        )
        member = Member(info, Timing(config.period), documents, resolver.resolve(), *saved)
        cleanup.callback(lambda: state.save_ledger(member.unsaved_ledger()))
        history = HistoryService(state.path / HISTORY, info, member, enforcer)
        jobs = JobServiceLoader(options, member, state, enforcer, endpoint)
        cleanup.callback(jobs.close)
        raise_limit()
        tune_garbage_collector()
        async with trio.open_nursery() as nursery:
            parts = adoption_plans, history, endpoint, jobs
            daemon = Daemon(info.name, member, state, enforcer, cleanup_process, *parts, nursery)
            daemon.start(local)
            nursery.start_soon(retry_on_emfile, state.save_on_change)
            nursery.start_soon(
                retry_on_emfile, directory.save_on_change, state.path / USERS, daemon.poller
            )
            nursery.start_soon(trim_heap_periodically)
            nursery.start_soon(retry_on_emfile, notifier.run)
            nursery.start_soon(retry_on_emfile, resolver.resolve_forever, daemon)
            is_enforcing = partial(_is_enforcing, options, documents)
            if enforcer:
                guard = partial(guard_memory, enforcer, state.path, documents, config.period)
                nursery.start_soon(
                    retry_on_emfile, guard, daemon.poller, is_enforcing, daemon.handle
                )
            if enforcer and runs_in_slice():
                nursery.start_soon(retry_on_emfile, keep_slice_weight, is_enforcing, daemon.poller)
            if serve_http:
                nursery.start_soon(serve_http, daemon.requests.ask, daemon.health)
            log.info("stopping", signal=signal.Signals(await anext(signals)).name)
            daemon.handle(events.Stopped())
            nursery.cancel_scope.cancel()
        await history.close()
    if daemon.quit_reason:
        raise Failure(daemon.quit_reason)


def _open_http(
    options: AgentOptions, cleanup: contextlib.ExitStack
) -> Callable[..., Awaitable[None]] | None:
    """Binds the HTTP port now, so a bad flag or a busy port stops the agent before it joins."""
    if options.http is None:
        return None
    from rackbank.agents.web.access import HttpAccess
    from rackbank.agents.web.server import serve_http

    access = HttpAccess(options.http, options.http_token_file)
    listener = cleanup.enter_context(access.listen())
    return partial(serve_http, listener, access, options.cluster, options.state / HISTORY)


def _location(options: AgentOptions, address: str) -> str:
    if options.topology is None:
        return options.location or DEFAULT_LOCATION
    from rackbank.agents.daemon.location import find_location

    return find_location(options.topology, options.labels, options.name, address, options.location)


class _SeedResolver:
    """Keeps the seeds' addresses current, since DNS records change, and pods come and go."""

    def __init__(
        self, seeds: tuple[str, ...], port: int, own: str, find: Callable[[], list[str]] | None
    ) -> None:
        self._seeds, self._port, self._own, self._find = seeds, port, own, find
        self._unresolved: list[str] = []
        self._addresses: tuple[str, ...] = ()

    def resolve(self) -> tuple[str, ...]:
        seeds = (*self._seeds, *(self._find() if self._find else ()))
        found = resolve_seeds(seeds, self._port, self._own)
        unresolved = [seed for seed, addresses in found.items() if not addresses]
        for seed in unresolved if unresolved != self._unresolved else ():
            log.warning("seed_unresolved", seed=seed, own_address=self._own)
        self._unresolved = unresolved
        self._addresses = tuple(dict.fromkeys(a for each in found.values() for a in each))
        return self._addresses

    async def resolve_forever(self, daemon: Daemon) -> None:
        while self._find or not all(is_numeric(seed, self._port) for seed in self._seeds):
            await trio.sleep(RESOLVE_RETRY_S if self._unresolved else RESOLVE_S)
            if self._find and daemon.health.member.root not in (None, self._own):
                continue  # Only a root looks for other trees, so the rest spare the API server.
            before = set(self._addresses)
            addresses = await trio.to_thread.run_sync(self.resolve, abandon_on_cancel=True)
            if set(addresses) != before:
                daemon.handle(events.SeedsResolved(addresses))


def open_enforcer(
    options: AgentOptions, state: StateFolder, documents: DocumentStore, cleanup: CleanupProcess
) -> tuple[Enforcer | None, AdoptionPlanHandler]:
    """Opens the enforcer that the options and the machine allow."""
    if options.manager_only:
        return None, AdoptionPlanHandler(documents, "it is manager-only")
    reason = "asked for"
    if options.signals != "always":
        try:
            own = _open_cgroups(options, state, _is_enforcing(options, documents), cleanup)
        except Failure as error:
            if options.signals == "never":
                raise
            reason = str(error).partition(";")[0]
        else:
            return _add_adoption(own, options, state, documents)
    from rackbank.agents.cgroups.signal_enforcer import SignalEnforcer  # Only this needs psutil.

    log.warning("enforcing_by_signals", reason=reason)
    cpus = options.cpus or float(len(NodeCpus(pinned=options.pinned).current()))
    enforcer = SignalEnforcer(cpus, options.pinned, state.record.work, state.record_work)
    return enforcer, AdoptionPlanHandler(documents, "it has no cgroups")


def _is_enforcing(options: AgentOptions, documents: DocumentStore) -> bool:
    is_released = ReleaseMarker(options.state).is_set()
    return documents.modes.of(options.name) != "observe" and not is_released


def _open_cgroups(
    options: AgentOptions, state: StateFolder, is_enforcing: bool, cleanup: CleanupProcess
) -> CgroupEnforcer:
    name = home_name(state.record.cluster_id, options.name)
    if in_pod := bool(options.chart):  # The home is never made, and only says what the node is.
        home = HomeCgroup(find_cgroup(path="/").child(name), is_scope=False)
    else:
        earlier = HomeCgroup.find(name, state.record.work)
        home = plan_home(name, options.cgroup, earlier)
        if earlier or is_enforcing:
            home = open_home(home)
    try:
        enforcer = CgroupEnforcer(
            home,
            cpus=options.cpus,
            pinned=options.pinned,
            use_pressure=options.use_pressure,
            in_pod=in_pod,
            on_work=cleanup.on_work,
        )
    except OSError as error:
        leave_home(home)
        raise Failure(f"{home.work.cpu}: {error}; see that the agent may write there") from None
    state.record_work(home.record())
    has_pressure = options.use_pressure and home.cgroup.parent().waiting_s()
    version, source = home.cgroup.version, "pressure" if has_pressure else "schedstat"
    log.info("enforcing_by_cgroups", version=version, path=home.work.cpu, waiting_from=source)
    return enforcer


def _add_adoption(
    own: CgroupEnforcer, options: AgentOptions, state: StateFolder, documents: DocumentStore
) -> tuple[Enforcer, AdoptionPlanHandler]:
    if reason := _why_not_adopt(options):
        state.record.adopts_under = None
        if has_match_rules(documents.policy):
            log.warning("not_adopting", reason=reason)
        restore_all(state.path, log_cgroup_error)  # An earlier start may have adopted.
        return own, AdoptionPlanHandler(documents, reason)
    root = state.record.adopts_under = options.adopt_under or "/"
    # Without a scope, root's agent moves into the home before any weight is written.
    agent = [find_cgroup()] if own.home.is_scope or os.geteuid() or options.chart else []
    new_scanner = partial(CgroupScanner.of_this_machine, root, [own.home.cgroup, *agent])
    scanner = new_scanner()
    own_work = None if options.chart else scanner.path_of(own.home.work)
    if own_work and any(map(is_pods_root, own_work.split("/"))):
        own_work = None  # The agent's pod is weighed as a whole, like any that is in no class.
    pod_watch.state, pod_watch.kubeconfig = state.path, options.kubeconfig
    pod_watch.node = options.kubernetes_node
    node = NodeResources(own.cpus, own.metering, own_work, not own.home.is_scope)
    subtree = AdoptedSubtree(scanner, node, state.path, Systemd())
    plans = AdoptionPlanHandler(documents, new_scanner, subtree)
    return AdoptingEnforcer(own, subtree, documents), plans


def _why_not_adopt(options: AgentOptions) -> str | None:
    if options.no_adopt:
        return "it was started with --no-adopt, or by `dev up`"
    if options.adopt_under:
        return None
    if options.cpus or options.pinned:
        return "--cpus or --pin gives it only a part of the machine; name that with --adopt-under"
    if os.geteuid():
        return "it doesn't run as root"
    try:
        find_cgroup(path="/")
    except Failure:
        return "it can't see the root cgroup; name one that it can with --adopt-under"
    return None


def tune_garbage_collector() -> None:
    """Freezes all objects so far, and makes collections rarer. Call it once all is loaded."""
    gc.collect()
    gc.freeze()
    # A period creates many objects and almost no cycles, so the youngest generation is seldom
    # collected. The default of 10 for older generations would then keep 100 times the garbage.
    gc.set_threshold(50_000, 1, 1)


async def trim_heap_periodically() -> None:
    """Returns free pages to the kernel. glibc would keep all that lie below a page in use."""
    trim: Callable[[int], int] | None = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        trim(0)
        await trio.sleep(TRIM_S)


class SystemdNotifier:
    """Tells systemd that the agent is ready, and then pings its watchdog. See sd_notify(3)."""

    def __init__(self) -> None:
        """Removes systemd's variables from the environment, so that no child can use them."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        deadline_usec = os.environ.pop("WATCHDOG_USEC", "")
        watched_pid = os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._ping_s = math.inf
        if deadline_usec.isdecimal() and int(deadline_usec) and watched_pid == str(os.getpid()):
            self._ping_s = int(deadline_usec) / 1e6 / _PINGS_PER_DEADLINE

    async def run(self) -> None:
        """Runs in the agent's main thread, so the pings stop if the agent hangs."""
        if not self._address:
            return
        with trio.socket.socket(trio.socket.AF_UNIX, trio.socket.SOCK_DGRAM) as channel:
            message = b"READY=1"
            while True:
                try:
                    await channel.sendto(message, self._address)
                except OSError as error:
                    log.warning("notifying_failed", reason=str(error))
                await trio.sleep(self._ping_s)
                message = b"WATCHDOG=1"
