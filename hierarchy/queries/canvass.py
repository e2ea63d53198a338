"""Gathers what several members find on their own machines."""

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.context import MemberSettings
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.wire.local import Canvass, Result
from rackbank.hierarchy.wire.requests import Findings, PeerReply, Problem


def query_nodes(settings: MemberSettings, request: Canvass) -> Coroutine[Result]:
    """Puts one query to the machines of several members, and gathers the replies."""
    addresses = request.addresses or (settings.address,)
    replies = yield [Call(address, request.inquiry) for address in addresses]
    return Result({"asked": settings.name, "replies": [*map(_node_reply_as_json, replies)]})


def _node_reply_as_json(reply: PeerReply | None) -> dict[str, str]:
    if isinstance(reply, Findings):
        return {"json": reply.json}
    return {"problem": reply.text if isinstance(reply, Problem) else "it didn't answer"}
