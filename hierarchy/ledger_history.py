"""Fills the root's ledger from the nodes' usage history, where the ledger can't know the past.

That is when a policy gains or changes a `half_life`, and when a root takes its seat with an empty
ledger. Each node decays its own hours, so the root only adds up one number for each class and node.
The sums are merged like any other copy of the ledger, and so never count usage twice.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from rackbank.banking.ledger import AccountRow
from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.messages import ClassName
from rackbank.hierarchy.wire.requests import DECAYED_USAGE_TOPIC, Amount, NodeQuery, NodeReply
from rackbank.policy.classes import Policy, parent_of

NODES_AT_ONCE = 8
_REPLY = TypeAdapter(dict[str, dict[ClassName, Amount]])


def read_history(
    view: TreeView, policy: Policy, half_lives: Sequence[float]
) -> Coroutine[dict[str, AccountRow]]:
    """The accounts that history gives the classes under these half-lives. A node that doesn't
    answer is left out."""
    nodes = [each.address for each in (yield from walk_tree(view)).alive() if not each.manager_only]
    rows: dict[str, AccountRow] = {}
    for half_life in half_lives:
        query = NodeQuery(DECAYED_USAGE_TOPIC, json.dumps({"half_life": half_life}))
        billed: defaultdict[str, float] = defaultdict(float)
        for first in range(0, len(nodes), NODES_AT_ONCE):
            replies = yield [Call(each, query) for each in nodes[first : first + NODES_AT_ONCE]]
            for reply in replies:
                for name, cpu_s in _usage_in(reply).items():
                    billed[name] += cpu_s
        used: defaultdict[str, float] = defaultdict(float)
        for name, cpu_s in billed.items():
            for each in policy.lineage(name):
                if policy.half_life(parent_of(each.name)) == half_life:
                    used[each.name] += cpu_s
        rows |= {n: (0.0, 0.0, half_life, 0.0, 0.0, cpu_s, 0.0, 0.0) for n, cpu_s in used.items()}
    return rows


def _usage_in(reply: object) -> dict[str, float]:
    try:
        return _REPLY.validate_json(reply.json)["used"] if isinstance(reply, NodeReply) else {}
    except (ValidationError, KeyError):
        return {}
