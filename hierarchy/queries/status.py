"""`status`, the documents in force and `policy history`, as local users are told them."""

from rackbank.common.serialization import as_dict
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Errand
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.signed.history import open_conflicts, revisions
from rackbank.hierarchy.signed.mode import Modes
from rackbank.hierarchy.signed.shelf import Shelf, versions_in
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Entry
from rackbank.topology.location import natural_order


def status(context: Context) -> Errand[Result]:
    found = yield from walk(context)
    members = sorted(
        found.members(), key=lambda e: (natural_order(e.card.location), natural_order(e.card.name))
    )
    managers = []
    for domain in sorted(found.rolls, key=natural_order):
        roll = found.rolls[domain]
        own = (e for e in roll.entries if e.card.address == roll.holder and e.state == "alive")
        if entry := next(own, None):
            managers.append({"domain": domain, "member": entry.card.name, "term": roll.term})
    shelf = context.shelf
    return Result(
        {
            "members": [_describe(entry, shelf.modes) for entry in members],
            "managers": managers,
            "policy": {
                "version": shelf.documents["policy"].version,
                "conflicts": [each.id for each in open_conflicts(shelf.history)],
            },
            "mode": shelf.modes.usual,
            "keys": {
                "version": shelf.stamp_of("keyring")[0],
                "rotating": len(shelf.keyring.keys) > 1,
            },
            "unlisted": found.unlisted(),
        }
    )


def documents(shelf: Shelf) -> Result:
    """Those in force, by kind. Of the keyring, which is secret, only the keys' ids."""
    told = {kind: as_dict(each) | {"stamp": each.stamp} for kind, each in shelf.documents.items()}
    if "keyring" in told:
        ids = [key.id for key in shelf.keyring.keys]
        told["keyring"] |= {"text": "", "ids": ids, "retired": shelf.keyring.retired}
    told["policy"]["conflicts"] = [each.document.stamp[1] for each in open_conflicts(shelf.history)]
    told["policy"]["history"] = list(shelf.history)
    return Result({**told})


def history(shelf: Shelf) -> Result:
    policies = [
        {
            "version": each.document.version,
            "id": each.id,
            "author": each.document.author,
            "signed_at": each.document.signed_at,
            "in_force": each.document == shelf.documents["policy"],
            "conflict": each.lost,
            "settled": each.settled,
            "text": each.document.text,
        }
        for each in reversed(revisions(shelf.history))
    ]
    return Result({"policies": policies})


def _describe(entry: Entry, modes: Modes) -> dict[str, object]:
    card = entry.card
    return {
        "name": card.name,
        "location": card.location,
        "cpus": float(f"{card.cpus:.6g}"),  # It crossed the wire as a 32-bit float.
        "state": entry.state,
        "address": card.address,
        "pid": card.pid,
        "manager_only": card.manager_only,
        "release": card.release,
        "incarnation": card.incarnation,
        "versions": versions_in(entry.versions) if entry.versions else None,
        "disk_failing": entry.disk_failing,
        "mode": modes.of(card.name),
        "released": entry.released,
        "drained": card.name in modes.drained,
    }
