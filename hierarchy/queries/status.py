"""`status`, the documents in force and `policy history`, as local users are by_kind them."""

from rackbank.common.rpc import Coroutine
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.signed.history import open_conflicts, revisions
from rackbank.hierarchy.signed.mode import Modes
from rackbank.hierarchy.signed.shelf import Shelf, versions_in
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.local import GetDocuments, GetHistory, GetStatus, Result
from rackbank.hierarchy.wire.requests import Entry
from rackbank.topology.location import natural_order


def get_status(view: TreeView, documents: Shelf, _: GetStatus) -> Coroutine[Result]:
    """Every member and manager, and the versions of the documents in force."""
    found = yield from walk(view)
    members = sorted(
        found.members(), key=lambda e: (natural_order(e.card.location), natural_order(e.card.name))
    )
    managers = []
    for domain in sorted(found.rolls, key=natural_order):
        member_list = found.rolls[domain]
        alive = (entry for entry in member_list.entries if entry.state == "alive")
        if entry := next((e for e in alive if e.card.address == member_list.holder), None):
            managers.append({"domain": domain, "member": entry.card.name, "term": member_list.term})
    return Result(
        {
            "members": [_member_as_json(entry, documents.modes) for entry in members],
            "managers": managers,
            "policy": {
                "version": documents.documents["policy"].version,
                "conflicts": [each.id for each in open_conflicts(documents.history)],
            },
            "mode": documents.modes.usual,
            "keys": {
                "version": documents.stamp_of("keyring")[0],
                "rotating": len(documents.keyring.keys) > 1,
            },
            "unlisted": found.unlisted(),
        }
    )


def get_documents(documents: Shelf, sync: Spreader, _: GetDocuments) -> Coroutine[Result]:
    """The documents in force, by kind. The keyring is secret, so only its keys' ids are shown."""
    yield from sync.catch_up()
    by_kind = {
        kind: as_dict(each) | {"stamp": each.stamp} for kind, each in documents.documents.items()
    }
    if "keyring" in by_kind:
        ids = [key.id for key in documents.keyring.keys]
        by_kind["keyring"] |= {"text": "", "ids": ids, "retired": documents.keyring.retired}
    by_kind["policy"]["conflicts"] = [
        each.document.stamp[1] for each in open_conflicts(documents.history)
    ]
    by_kind["policy"]["history"] = list(documents.history)
    return Result({**by_kind})


def get_history(documents: Shelf, sync: Spreader, _: GetHistory) -> Coroutine[Result]:
    """The policy history, the oldest first."""
    yield from sync.catch_up()
    policies = [
        {
            "version": each.document.version,
            "id": each.id,
            "author": each.document.author,
            "signed_at": each.document.signed_at,
            "in_force": each.document == documents.documents["policy"],
            "conflict": each.lost,
            "settled": each.settled,
            "text": each.document.text,
        }
        for each in reversed(revisions(documents.history))
    ]
    return Result({"policies": policies})


def _member_as_json(entry: Entry, modes: Modes) -> dict[str, object]:
    member = entry.card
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
