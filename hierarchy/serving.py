"""Routes each request, from a peer or a local user, to what answers it."""

from typing import assert_never

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Errand, pass_on
from rackbank.hierarchy.queries import (
    breakdown,
    canvass,
    forgetting,
    happenings,
    holdings,
    latency,
    shares,
    status,
)
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.signed import publishing
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.upkeep import rolls
from rackbank.hierarchy.upkeep.chronicler import Chronicler
from rackbank.hierarchy.upkeep.registrar import Registrar
from rackbank.hierarchy.wire import local, requests


def serve(
    context: Context,
    position: Position,
    spreader: Spreader,
    registrar: Registrar,
    chronicler: Chronicler,
    request: local.Request,
) -> Errand[local.Reply]:
    match request:
        case requests.Survey():
            return rolls.roll_of(context, position, request)
        case requests.CopyRoll():
            return rolls.keep_roll(context, position, request)
        case requests.Forget():
            return (yield from rolls.forget(context, position, request))
        case requests.GetTotals():
            if (root := position.seats.get(0)) and root.total:
                return shares.totals_of(root.total, root)
            return requests.Roll(position.manager_of(0), 0, ())
        case requests.GetParts():
            return breakdown.parts_of(position, request)
        case requests.Tell():
            return chronicler.hear(request)
        case requests.Fetch():
            return spreader.documents_for(request)
        case requests.Keep():
            return (yield from spreader.keep(request))
        case requests.Vet():
            return publishing.vet(context, request)
        case requests.Forward():
            return (yield from pass_on(request, context.period_s))
        case requests.Advertise():
            return registrar.keep_summary(request)
        case requests.Look():
            return holdings.look(context, request)
        case requests.DropGuest():
            return (yield from registrar.drop_guest(request))
        case requests.Sound():
            return (yield from latency.sound(context, position, request))
        case requests.Inquire():
            (findings,) = yield [request]
            return findings or requests.Unanswered()
        case requests.Link():  # Where jobs are on, the driver takes this itself.
            return requests.Unanswered()
        case local.Canvass():
            return (yield from canvass.canvass(context, request))
        case local.GetStatus():
            return (yield from status.status(context))
        case local.GetShares(of="/"):
            return (yield from shares.shares(context))
        case local.GetShares():
            return (yield from breakdown.shares_of(context, request))
        case local.GetBreakdown():
            return (yield from breakdown.breakdown(context, request))
        case local.Explain():
            return (yield from shares.explanation(context, request))
        case local.GetEvents():
            return (yield from happenings.events(context, request))
        case local.GetDocuments():
            yield from spreader.catch_up()
            return status.documents(context.shelf)
        case local.GetHistory():
            yield from spreader.catch_up()
            return status.history(context.shelf)
        case local.VetEverywhere():
            alive, vet = (yield from walk(context)).alive(), requests.Vet("policy", request.text)
            return (yield from publishing.vet_with(context, alive, vet)) or local.Result({})
        case local.Publish():
            return (yield from publishing.publish(context, position, spreader, request.document))
        case local.ForgetMembers():
            return (yield from forgetting.forget_members(context, request))
        case local.GetRevision():
            return (yield from shares.revision(context))
        case local.GetLatency():
            return (yield from latency.latency(context, request))
        case local.GetGuests():
            return (yield from holdings.guests(context))
        case local.Locate():
            return (yield from holdings.locate(context, request))
        case local.AddBlocks() | local.RemoveBlocks():
            return (yield from registrar.change_blocks(request))
        case local.AddGuest():
            return (yield from registrar.add_guest(request))
        case local.RemoveGuest():
            return (yield from registrar.remove_guest(request))
        case _:
            assert_never(request)
