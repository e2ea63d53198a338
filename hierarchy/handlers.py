"""The table of every request that a member answers, from a peer or from a local user."""

from functools import partial

from rackbank.common.rpc import Coroutine, HandlerTable
from rackbank.hierarchy.documents.distribution import DocumentPublisher, DocumentSync
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.event_replication import EventReplicator, get_events
from rackbank.hierarchy.inventory import InventoryRegistry, get_guests, locate
from rackbank.hierarchy.ledger_replication import LedgerReplicator
from rackbank.hierarchy.queries import members, shares, totals
from rackbank.hierarchy.rpc import forward_request
from rackbank.hierarchy.tree.maintenance import forget_children, list_members, store_member_list
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import local, requests


def handler_table(
    view: TreeView,
    documents: DocumentStore,
    event_log: EventLog,
    membership: Membership,
    sync: DocumentSync,
    registry: InventoryRegistry,
    replicator: EventReplicator,
    ledger: LedgerReplicator,
    count_work: totals.CountWork,
) -> HandlerTable[local.Reply]:
    """Binds each handler to the parts of one member that the handler needs."""
    settings = view.settings
    publisher = DocumentPublisher(view, documents, event_log, membership, sync)
    return HandlerTable(
        local.Request,
        {
            requests.ListMembers: partial(list_members, membership),
            requests.MemberListCopy: partial(store_member_list, membership),
            requests.ForgetChildren: partial(forget_children, membership),
            requests.GetTotals: partial(totals.get_totals, membership, count_work),
            requests.GetSubtotals: partial(shares.get_subtotals, membership),
            requests.PushEvents: replicator.on_push,
            requests.PushLedger: ledger.on_push,
            requests.FetchDocuments: sync.on_fetch,
            requests.StoreDocument: sync.on_store,
            requests.ValidateDocument: publisher.validate,
            requests.Forward: partial(forward_request, settings),
            requests.InventorySummary: registry.store_summary,
            requests.ListInventory: registry.list_inventory,
            requests.DropGuest: registry.drop_guest,
            requests.MeasureRtt: partial(members.measure_rtt, membership),
            requests.NodeQuery: _query_machine,
            # Where jobs are enabled, the driver takes this request before the member sees it.
            requests.OpenLink: lambda _: requests.Unanswered(),
            local.QueryNodes: partial(members.query_nodes, settings),
            local.GetStatus: partial(members.get_status, view, documents),
            local.GetShares: partial(shares.get_shares, view, documents),
            local.GetBreakdown: partial(shares.get_breakdown, view, documents),
            local.Explain: partial(shares.explain_class, view, documents),
            local.GetUsers: partial(_get_users, view),
            local.GetLoads | local.GetClassWork: partial(_get_class_load, view),
            local.GetEvents: partial(get_events, view, documents, event_log),
            local.GetDocuments: partial(members.get_documents, sync),
            local.GetHistory: partial(members.get_history, sync),
            local.ValidatePolicy: publisher.validate_policy,
            local.Publish: publisher.publish,
            local.ForgetMembers: partial(members.forget_members, view),
            local.GetRevision: partial(shares.get_revision, view),
            local.GetLatency: partial(members.get_latency, view),
            local.GetGuests: partial(get_guests, view),
            local.Locate: partial(locate, view),
            local.AddBlocks: registry.add_blocks,
            local.RemoveBlocks: registry.remove_blocks,
            local.AddGuest: registry.add_guest,
            local.RemoveGuest: registry.remove_guest,
        },
    )


def _get_users(view: TreeView, request: local.GetUsers) -> local.LocalCoroutine:
    from rackbank.hierarchy.queries.users import get_users  # Its validators cost memory.

    return get_users(view, request)


def _get_class_load(
    view: TreeView, request: local.GetLoads | local.GetClassWork
) -> local.LocalCoroutine:
    from rackbank.hierarchy.queries import class_load  # Only the page needs it.

    if isinstance(request, local.GetLoads):
        return class_load.get_loads(view, request)
    return class_load.get_class_work(view, request)


def _query_machine(query: requests.NodeQuery) -> Coroutine[requests.PeerReply]:
    return (yield query) or requests.Unanswered()
