"""Puts an agent together from its options and folders, runs it, and takes it apart."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import trio

from rackbank import __version__
from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.daemon.driver import Daemon
from rackbank.agents.daemon.enforcing import open_enforcer
from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.memory import keep_trimmed, settle_in
from rackbank.agents.daemon.notify import Notifier
from rackbank.agents.daemon.options import Options
from rackbank.agents.folders import DEV_PLAN, socket_folders
from rackbank.agents.history.service import History
from rackbank.agents.jobs.switch import JobsSwitch
from rackbank.agents.local.server import LocalServer
from rackbank.agents.network.addresses import choose_address, is_numeric, resolve_seeds
from rackbank.agents.network.endpoint import Endpoint
from rackbank.agents.network.faults import Faults
from rackbank.agents.state import HISTORY, State
from rackbank.agents.work.mounts import find_cgroup
from rackbank.hierarchy import events
from rackbank.hierarchy.context import Timing
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.wire.messages import Card
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.text.inputs import BadInput, Failure

RESOLVE_S = 30.0
RESOLVE_AGAIN_S = 3.0
"""While some seed's name doesn't resolve."""


def run_agent(options: Options) -> None:
    """Runs until SIGTERM or SIGINT."""
    trio.run(_run, options)


async def _run(options: Options) -> None:
    notifier = Notifier()
    # Signals are caught before anything is made, so that whatever is made is taken apart again.
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        contextlib.ExitStack() as cleanup,
    ):
        folder = ClusterFolder.open(options.cluster)
        configuration, key, shelf = folder.configuration, folder.cluster_key(), folder.shelf()
        seeds = (*options.join, *configuration.seeds)
        address = choose_address(options.address, seeds, options.port or configuration.port)
        location = _location(options, address)
        for flag, path in (("--cgroup", options.cgroup), ("--adopt-under", options.adopt_under)):
            if path and not find_cgroup(path=path).exists():
                raise BadInput(f"{flag}: there is no cgroup {path}; make it, or name another")
        serve_http = _open_http(options, cleanup)
        state = State(options.state, configuration.id)
        state.fill(shelf)
        faults = Faults(folder.path, address) if (folder.path / DEV_PLAN).exists() else None
        endpoint = Endpoint(address, key, shelf.keyring, faults)
        local = LocalServer(socket_folders(options.cluster), options.name)
        cleanup.callback(local.close)
        state.record.name = options.name
        enforcer, inquiries = open_enforcer(options, state, shelf)
        if enforcer:
            cleanup.callback(enforcer.close)
        state.save_record()
        cleanup.callback(state.save_record)

        card = Card(
            options.name,
            address,
            location,
            enforcer.cpus if enforcer else 0.0,
            state.record.incarnation,
            options.manager_only,
            os.getpid(),
            __version__,
        )
        log.info("started", name=card.name, address=address, location=card.location, cpus=card.cpus)
        resolver = _SeedResolver(seeds, configuration.port, address)
        timing, holdings = Timing(configuration.period), state.holdings()
        member = Member(
            card, timing, shelf, resolver.resolve(), state.memory(), holdings, state.happenings()
        )
        history = History(state.path / HISTORY, card, member, enforcer)
        jobs = JobsSwitch(options, member, state, enforcer, endpoint)
        cleanup.callback(jobs.close)
        settle_in()
        async with trio.open_nursery() as nursery:
            daemon = Daemon(
                card.name, member, state, enforcer, inquiries, history, endpoint, jobs, nursery
            )
            daemon.start(local)
            nursery.start_soon(state.keep_saved)
            nursery.start_soon(keep_trimmed)
            nursery.start_soon(notifier.run)
            nursery.start_soon(resolver.follow, daemon)
            if serve_http:
                nursery.start_soon(serve_http, daemon.requests.ask, daemon.vitals)
            await _stop_on_signal(signals, daemon)
            nursery.cancel_scope.cancel()
        await history.close()
    if daemon.quit_reason:
        raise Failure(daemon.quit_reason)


async def _stop_on_signal(signals: AsyncIterator[int], daemon: Daemon) -> None:
    log.info("stopping", signal=signal.Signals(await anext(signals)).name)
    daemon.handle(events.Stopped())


def _open_http(
    options: Options, cleanup: contextlib.ExitStack
) -> Callable[..., Awaitable[None]] | None:
    """It listens at once, so that a bad flag or a port in use stops the agent before it joins."""
    if options.http is None:
        return None
    from rackbank.agents.web.access import Access
    from rackbank.agents.web.site import serve_site

    access = Access(options.http, options.http_token_file)
    return partial(serve_site, cleanup.enter_context(access.listen()), access, options.cluster)


def _location(options: Options, address: str) -> str:
    if options.topology is None:
        return options.location or DEFAULT_LOCATION
    from rackbank.agents.daemon.locating import find_location

    return find_location(options.topology, options.labels, options.name, address, options.location)


class _SeedResolver:
    """Keeps the seeds' addresses current, since a name may come to stand for another."""

    def __init__(self, seeds: tuple[str, ...], port: int, own: str) -> None:
        self._seeds, self._port, self._own = seeds, port, own
        self._unresolved: list[str] = []
        self._addresses: tuple[str, ...] = ()

    def resolve(self) -> tuple[str, ...]:
        found = resolve_seeds(self._seeds, self._port, self._own)
        unresolved = [seed for seed, addresses in found.items() if not addresses]
        for seed in unresolved if unresolved != self._unresolved else ():
            log.warning("seed_unresolved", seed=seed, own_address=self._own)
        self._unresolved = unresolved
        self._addresses = tuple(dict.fromkeys(a for each in found.values() for a in each))
        return self._addresses

    async def follow(self, daemon: Daemon) -> None:
        while not all(is_numeric(seed, self._port) for seed in self._seeds):
            await trio.sleep(RESOLVE_AGAIN_S if self._unresolved else RESOLVE_S)
            before = set(self._addresses)
            addresses = await trio.to_thread.run_sync(self.resolve, abandon_on_cancel=True)
            if set(addresses) != before:
                daemon.handle(events.SeedsResolved(addresses))
