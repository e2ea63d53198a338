"""The table of every request that a member answers, from a peer or from a local user."""

from functools import partial

from rackbank.common.rpc import Coroutine, HandlerTable
from rackbank.hierarchy.chronicle import Chronicle
from rackbank.hierarchy.errands import forward_request
from rackbank.hierarchy.queries.breakdown import get_breakdown, get_shares, get_subtotals
from rackbank.hierarchy.queries.canvass import query_nodes
from rackbank.hierarchy.queries.forgetting import forget_members
from rackbank.hierarchy.queries.happenings import get_events
from rackbank.hierarchy.queries.holdings import get_guests, locate
from rackbank.hierarchy.queries.latency import get_latency, measure_rtt
from rackbank.hierarchy.queries.shares import explain_class, get_revision, get_totals
from rackbank.hierarchy.queries.status import get_documents, get_history, get_status
from rackbank.hierarchy.signed.publishing import DocumentPublisher
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.upkeep.chronicler import Chronicler
from rackbank.hierarchy.upkeep.registrar import Registrar
from rackbank.hierarchy.upkeep.rolls import forget_children, list_members, store_member_list
from rackbank.hierarchy.wire import local, requests


def handler_table(
    view: TreeView,
    documents: Shelf,
    event_log: Chronicle,
    membership: Position,
    sync: Spreader,
    registry: Registrar,
    replicator: Chronicler,
) -> HandlerTable[local.Reply]:
    """Binds each handler to the parts of one member that the handler needs."""
    settings = view.settings
    publisher = DocumentPublisher(view, documents, event_log, membership, sync)
    return HandlerTable(
        local.Request,
        {
            requests.Survey: partial(list_members, settings, membership),
            requests.CopyRoll: partial(store_member_list, settings, membership),
            requests.Forget: partial(forget_children, membership),
            requests.GetTotals: partial(get_totals, membership),
            requests.GetParts: partial(get_subtotals, membership),
            requests.Tell: replicator.on_push,
            requests.Fetch: sync.on_fetch,
            requests.Keep: sync.on_store,
            requests.Vet: publisher.validate,
            requests.Forward: partial(forward_request, settings),
            requests.Advertise: registry.store_summary,
            requests.Look: registry.list_inventory,
            requests.DropGuest: registry.drop_guest,
            requests.Sound: partial(measure_rtt, settings.address, membership),
            requests.Inquire: _query_machine,
            # Where jobs are enabled, the driver takes this request before the member sees it.
            requests.Link: lambda _: requests.Unanswered(),
            local.Canvass: partial(query_nodes, settings),
            local.GetStatus: partial(get_status, view, documents),
            local.GetShares: partial(get_shares, view, documents),
            local.GetBreakdown: partial(get_breakdown, view, documents),
            local.Explain: partial(explain_class, view, documents),
            local.GetEvents: partial(get_events, view, documents, event_log),
            local.GetDocuments: partial(get_documents, documents, sync),
            local.GetHistory: partial(get_history, documents, sync),
            local.VetEverywhere: publisher.validate_policy,
            local.Publish: publisher.publish,
            local.ForgetMembers: partial(forget_members, view),
            local.GetRevision: partial(get_revision, view),
            local.GetLatency: partial(get_latency, view),
            local.GetGuests: partial(get_guests, view),
            local.Locate: partial(locate, view),
            local.AddBlocks | local.RemoveBlocks: registry.change_blocks,
            local.AddGuest: registry.add_guest,
            local.RemoveGuest: registry.remove_guest,
        },
    )


def _query_machine(query: requests.Inquire) -> Coroutine[requests.PeerReply]:
    return (yield query) or requests.Unanswered()
