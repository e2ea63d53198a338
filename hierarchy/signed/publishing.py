"""Puts the operator's document in force: checked, then ordered by the root, then stored thrice."""

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.signed.describing import signing_of
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.signed.shelf import read_content
from rackbank.hierarchy.signed.spreading import Spreader
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.messages import Card
from rackbank.hierarchy.wire.requests import Done, Keep, Overtaken, Problem, Vet
from rackbank.topology.text.inputs import BadInput, listed

COPIES = 3
"""`apply` succeeds once this many members have the document on disk."""
CANDIDATES_MAX = 12
ASKED_PER_RELEASE = 3


def publish(
    context: Context, position: Position, spreader: Spreader, document: Document
) -> Errand[Result | Problem]:
    try:
        signing = signing_of(document, context.shelf)
    except BadInput as error:
        return Problem(str(error))
    if position.search:
        return Problem("this member is still looking for the tree; try again in a few seconds")
    alive = (yield from walk(context)).alive()
    if problem := (yield from vet_with(context, alive, Vet(document.kind, document.text))):
        return problem
    # The root hears first, so that of two at once, one fails.
    root = position.manager_of(0) or context.address
    replies = [*(yield [Call(root, Keep(document, first=True))])]
    if replies == [Overtaken()]:
        yield from spreader.fetch(root)
        return Problem(f"someone else has just changed the {document.kind}; look, and try again")
    candidates = [each for each in _copy_candidates(context, position, alive) if each != root]
    while candidates and (wanted := COPIES - replies.count(Done())):
        batch, candidates = candidates[:wanted], candidates[wanted:]
        replies += yield [Call(address, Keep(document)) for address in batch]
    if document in context.shelf and context.chronicle.wall_now is not None:
        context.chronicle.add([signing])
    faults = [each.text for each in replies if isinstance(each, Problem)]
    if copies := replies.count(Done()):
        return Result({"version": document.version, "copies": copies, "faults": faults})
    return Problem(
        f"no member has the {document.kind} on disk, so it may not last: "
        + (faults[0] if faults else "try again")
    )


def vet(context: Context, request: Vet) -> Done | Problem:
    """Whether this release can read a text. The operator's keys are read alike by all."""
    try:
        if request.kind != "operator":
            cluster_id = context.shelf.authority.cluster_id
            read_content(cluster_id, request.kind, request.text, f"the {request.kind}")
    except BadInput as error:
        return Problem(str(error))
    return Done()


def vet_with(context: Context, alive: list[Card], request: Vet) -> Errand[Problem | None]:
    """Has a member of each release that is running read the text."""
    by_release: dict[str, list[Card]] = {context.card.release: [context.card]}
    for card in alive:
        if card != context.card:
            by_release.setdefault(card.release, []).append(card)
    for release, cards in sorted(by_release.items()):
        if fault := (yield from _ask_any(cards, request)):
            return Problem(
                f"release {release} can't read this ({fault.partition(';')[0]}); "
                f"first upgrade {listed([card.name for card in cards])}"
            )
    return None


def _ask_any(cards: list[Card], request: Vet) -> Errand[str | None]:
    """If none answers, they are as good as dead, and the operator must not be kept waiting."""
    for card in cards[:ASKED_PER_RELEASE]:
        (reply,) = yield [Call(card.address, request)]
        if reply is not None:
            return reply.text if isinstance(reply, Problem) else None
    return None


def _copy_candidates(context: Context, position: Position, alive: list[Card]) -> list[str]:
    """Whom to ask for a copy: this member, then one in each other rack, then the rest."""
    by_rack = {card.location: card.address for card in alive}
    by_rack.pop(context.card.location, None)
    known = [context.address, *by_rack.values(), *(card.address for card in alive)]
    known += [*position.neighbours(), *context.peers]
    return list(dict.fromkeys(known))[:CANDIDATES_MAX]
