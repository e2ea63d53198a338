"""Gathers what several members find on their own machines."""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.wire.local import Canvass, Result
from rackbank.hierarchy.wire.requests import Findings, PeerReply, Problem


def canvass(context: Context, request: Canvass) -> Errand[Result]:
    addresses = request.addresses or (context.address,)
    replies = yield [Call(address, request.inquiry) for address in addresses]
    return Result({"asked": context.card.name, "replies": [*map(_describe, replies)]})


def _describe(reply: PeerReply | None) -> dict[str, str]:
    if isinstance(reply, Findings):
        return {"json": reply.json}
    silent = "it didn't answer"
    return {"problem": reply.text if isinstance(reply, Problem) else silent}
