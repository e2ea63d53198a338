"""Queries about the members: status, documents, latency, and forgetting members that are gone."""

import math
from collections.abc import Collection
from functools import cache

from rackbank.common.aliases import Json
from rackbank.common.errors import listed, quoted
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.documents.distribution import DocumentSync
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.documents.store import DocumentStore, open_conflicts, revisions, versions_in
from rackbank.hierarchy.queries.shares import count_instances
from rackbank.hierarchy.queries.totals import cluster_totals, offload_if_large
from rackbank.hierarchy.queries.walk import TreeWalk, walk_tree
from rackbank.hierarchy.rpc import Call, Echo
from rackbank.hierarchy.settings import MemberSettings
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import local, requests
from rackbank.hierarchy.wire.local import LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.requests import DomainTotals
from rackbank.policy.classes import Policy
from rackbank.topology.location import ROOT, domains, natural_sort_key

PINGS = 5
PAIRS_MAX = 10_000
SOURCES_AT_ONCE = 16


def get_status(view: TreeView, documents: DocumentStore, _: local.GetStatus) -> LocalCoroutine:
    """Every member and manager, and the versions of the documents in force."""
    found, policy = (yield from walk_tree(view)), documents.policy
    has_instances = ROOT in found.member_lists and policy.templates
    totals = (yield from cluster_totals(view)) if has_instances else None
    in_force = {
        "policy": {
            "version": documents.in_force["policy"].version,
            "conflicts": [each.id for each in open_conflicts(documents.history)],
        },
        "mode": documents.modes.default,
        "keys": {
            "version": documents.full_version_of("keyring")[0],
            "rotating": len(documents.keyring.keys) > 1,
        },
    }
    rows = len(found.members()) + (len(totals.demand) if totals else 0)
    return (
        yield from offload_if_large(rows, _status, found, documents.modes, in_force, policy, totals)
    )


def _status(
    found: TreeWalk, modes: Modes, in_force: Json, policy: Policy, totals: DomainTotals | None
) -> LocalReply:
    location_key = cache(natural_sort_key)
    members = sorted(
        found.members(),
        key=lambda e: (location_key(e.member.location), natural_sort_key(e.member.name)),
    )
    managers: list[dict[str, object]] = []
    for domain in sorted(found.member_lists, key=natural_sort_key):
        member_list = found.member_lists[domain]
        alive = (entry.member for entry in member_list.entries if entry.state == "alive")
        if manager := next((each for each in alive if each.address == member_list.manager), None):
            managers.append({"domain": domain, "member": manager.name, "term": member_list.term})
            if every_s := member_list.slowed_to_s:
                rate = member_list.bits_per_s
                managers[-1]["slowed"] = {"every_s": every_s, "bits_per_s": rate}
    return LocalReply(
        {
            "members": [_member_as_json(entry, modes) for entry in members],
            "managers": managers,
            **in_force,
            "unlisted": found.unlisted(),
            "templates": count_instances(policy, totals) if totals else [],
        }
    )


def get_documents(sync: DocumentSync, _: local.GetDocuments) -> LocalCoroutine:
    """The documents in force, by kind. The keyring is secret, so only its keys' ids are shown."""
    documents = yield from sync.catch_up()
    by_kind = {
        kind: as_dict(each) | {"author": each.author, "stamp": each.full_version}
        for kind, each in documents.in_force.items()
    }
    if "keyring" in by_kind:
        ids = [key.id for key in documents.keyring.keys]
        by_kind["keyring"] |= {"text": "", "ids": ids, "retired": documents.keyring.retired}
    conflicts = [each.document.hash for each in open_conflicts(documents.history)]
    by_kind["policy"] |= {"conflicts": conflicts, "history": list(documents.history)}
    return LocalReply({**by_kind})


def get_history(sync: DocumentSync, _: local.GetHistory) -> LocalCoroutine:
    """The policy history, the oldest first."""
    documents = yield from sync.catch_up()
    policies = [
        {
            "version": each.document.version,
            "id": each.id,
            "author": each.document.author,
            "signed_at": each.document.signed_at,
            "in_force": each.document == documents.in_force["policy"],
            "conflict": each.lost,
            "settled": each.settled,
            "text": each.document.text,
        }
        for each in reversed(revisions(documents.history))
    ]
    return LocalReply({"policies": policies})


def _member_as_json(entry: requests.MemberEntry, modes: Modes) -> dict[str, object]:
    member = entry.member
    return {
        "name": member.name,
        "location": member.location,
        "cpus": float(f"{member.cpus:.6g}"),  # It crossed the wire as a 32-bit float.
        "state": entry.state,
        "address": member.address,
        "pid": member.pid,
        "manager_only": member.manager_only,
        "release": member.release,
        "incarnation": member.incarnation,
        "versions": versions_in(entry.versions) if entry.versions else None,
        "disk_failing": entry.disk_failing,
        "mode": modes.of(member.name),
        "released": entry.released,
        "drained": member.name in modes.drained,
    }


def forget_members(view: TreeView, request: local.ForgetMembers) -> LocalCoroutine:
    """Removes members that are gone from their managers' lists: all that are named, or none."""
    found = yield from walk_tree(view)
    for name in request.names:
        entry = found.member(name)
        if entry is None:
            return ErrorReply(f"there is no member {quoted(name)}; see `rackbank status`")
        if entry.state not in requests.GONE:
            advice = "stop it, or wait until it is dead"
            return ErrorReply(f'member "{name}" is {entry.state}; {advice}')
    within = set(request.domains)
    if unknown := within - {d for each in found.members() for d in domains(each.member.location)}:
        return ErrorReply(f"there is no domain {quoted(min(unknown))}; see `rackbank status`")
    names = set(request.names) | {
        entry.member.name
        for entry in found.members()
        if entry.state in requests.GONE and within.intersection(domains(entry.member.location))
    }
    if unreached := (yield from remove_from_lists(found, names, within)):
        return ErrorReply(f"the manager of {listed(unreached)} didn't confirm that; try again")
    return LocalReply({"forgotten": sorted(names, key=natural_sort_key)})


def remove_from_lists(
    found: TreeWalk, names: Collection[str], within: Collection[str] = ()
) -> Coroutine[list[str]]:
    """Has every manager that lists these members as gone forget them, and the domains `within`.

    Returns the domains whose managers didn't confirm that.
    """
    calls = {}
    still_missing = () if ROOT in within else found.missing()
    for domain, member_list in found.member_lists.items():
        gone = [entry for entry in member_list.entries if entry.state in requests.GONE]
        here = {e.member.name for e in gone} | {each.member.name for e in gone for each in e.sample}
        whole = [e.domain for e in gone if e.domain and any(d in within for d in domains(e.domain))]
        named = sorted(name for name in here if name in names)
        missing = tuple(each for each in member_list.missing if each not in still_missing)
        if member_list.manager and (named or whole or missing):
            forget = requests.ForgetChildren(domain, tuple(named), tuple(whole), missing)
            calls[domain] = Call(member_list.manager, forget)
    replies = yield list(calls.values())
    return [d for d, reply in zip(calls, replies, strict=True) if reply != requests.Done()]


def query_nodes(settings: MemberSettings, request: local.QueryNodes) -> LocalCoroutine:
    """Puts one query to the machines of several members, and gathers the replies."""
    addresses = request.addresses or (settings.address,)
    replies = yield [Call(address, request.query) for address in addresses]
    return LocalReply({"asked": settings.name, "replies": [*map(_node_reply_as_json, replies)]})


def _node_reply_as_json(reply: requests.PeerReply | None) -> dict[str, str]:
    if isinstance(reply, requests.NodeReply):
        return {"json": reply.json}
    return {"problem": reply.text if isinstance(reply, ErrorReply) else "it didn't answer"}


def measure_rtt(
    membership: Membership, request: requests.MeasureRtt
) -> Coroutine[requests.RttResults]:
    """Times this member's round trips to the targets.

    The round trip to the manager is known from reports and their grants. Any other target is pinged
    several times, and the shortest time counts, since whatever disturbs a sample lengthens it.
    """
    known = {membership.settings.address: 0.0}
    if membership.uplink and (passive := membership.uplink.round_trip_s()) is not None:
        known[membership.uplink.address] = passive
    to_ping = [address for address in request.targets if address not in known]
    for attempt in range(PINGS):
        for address, seconds in zip(to_ping, (yield [*map(Echo, to_ping)]), strict=True):
            if seconds is not None:
                known[address] = min(known.get(address, math.inf), seconds)
        if attempt:  # A target that has been silent twice is given up.
            to_ping = [address for address in to_ping if address in known]
    return requests.RttResults(tuple(known.get(address) for address in request.targets))


def get_latency(view: TreeView, request: local.GetLatency) -> LocalCoroutine:
    """A row of round trips for each source, with None for a pair that couldn't be measured."""
    if len(request.sources) * len(request.targets) > PAIRS_MAX:
        return ErrorReply(f"latency is probed for up to {PAIRS_MAX:,} pairs at a time; name fewer")
    addresses = {each.name: each.address for each in (yield from walk_tree(view)).alive()}
    sources, targets = (
        list(dict.fromkeys(addresses[name] for name in names if name in addresses))
        for names in (request.sources, request.targets)
    )
    seconds: dict[tuple[str | None, str | None], float | None] = {}
    for first_target in range(0, len(targets), requests.RTT_TARGETS_MAX):
        batch = tuple(targets[first_target : first_target + requests.RTT_TARGETS_MAX])
        for first_source in range(0, len(sources), SOURCES_AT_ONCE):
            asked = sources[first_source : first_source + SOURCES_AT_ONCE]
            replies = yield [Call(source, requests.MeasureRtt(batch)) for source in asked]
            for source, reply in zip(asked, replies, strict=True):
                found = reply.seconds if isinstance(reply, requests.RttResults) else ()
                seconds |= {(source, to): each for to, each in zip(batch, found, strict=False)}
    rows = [
        [seconds.get((addresses.get(source), addresses.get(to))) for to in request.targets]
        for source in request.sources
    ]
    return LocalReply({"rows": rows})
