"""A manager's answer to a member that asks to join at or beneath its domain."""

from dataclasses import replace
from itertools import islice

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.tree.lineage import next_count
from rackbank.hierarchy.tree.roster import Child
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.messages import Card, Join, Refer, Refuse, Welcome, Yield

PEERS_OFFERED = 3
CHALLENGE_PERIODS = 4
"""A claim to a name that comes this long after the first starts the dispute afresh."""


def admit(context: Context, seat: Seat, join: Join) -> None:
    card = join.claim.card
    child = seat.roster.new_child(card)
    incumbent = seat.roster.children.get(child.key)
    holds_seat = join.top == seat.depth + 1
    if incumbent and not incumbent.gone and incumbent.card.address != card.address:
        if child.domain is None:
            _dispute_name(context, incumbent, card)
            return
        if not holds_seat:
            context.send(card.address, Refer(incumbent.card.address))
            return
        if not _displaces(context, seat, incumbent, join):
            return
    if incumbent is None and not seat.roster.make_room():
        context.log("too_many_children", warning=True, domain=seat.domain, refused=card.name)
        return

    child.members = 0  # A seat that was only offered must not outweigh one that is held.
    if holds_seat:
        child.members, child.term = join.claim.members, join.claim.term
        seat.raise_term(join.term_floor)
    if incumbent:
        _carry_over(incumbent, child, holds_seat=holds_seat)
    peers = tuple(each.card.address for each in islice(seat.roster.others(), PEERS_OFFERED))
    seat.roster.add(child)
    child.lineage = context.posts.digest(seat.depth)
    welcome = Welcome(seat.depth, seat.post, child.term, peers, child.card.incarnation)
    context.send(card.address, welcome)
    context.send(card.address, context.posts.message(seat.depth))


def _carry_over(incumbent: Child, child: Child, *, holds_seat: bool) -> None:
    card = child.card
    if incumbent.gone != "dead":
        child.tally = incumbent.tally  # The work runs on while agents and seats change.
    child.summary = incumbent.summary
    if child.domain:
        kept_seat = holds_seat and incumbent.card.address == card.address
        child.term = max(child.term, incumbent.term if kept_seat else next_count(incumbent.term))
        child.sample, child.sample_tenure = incumbent.sample, incumbent.sample_tenure
    for known in (incumbent.card, *(each.card for each in incumbent.sample)):
        if known.name == card.name:
            is_this_start = (known.pid, known.address) == (card.pid, card.address)
            least = known.incarnation if is_this_start else next_count(known.incarnation)
            child.card = replace(card, incarnation=max(least, card.incarnation))
            return


def _displaces(context: Context, seat: Seat, incumbent: Child, join: Join) -> bool:
    """Judges between two managers of one domain, and tells the loser."""
    holder, challenger = incumbent.card.address, join.claim.card.address
    # This member keeps its own, since its higher seats rest on that one.
    won = holder != context.address and join.claim.beats(incumbent.claim(context.now))
    winner, loser = (challenger, holder) if won else (holder, challenger)
    context.send(loser, Yield(seat.depth + 1, winner, max(incumbent.term, join.claim.term)))
    return won


def _dispute_name(context: Context, owner: Child, card: Card) -> None:
    """The newcomer is a duplicate if the owner speaks again; otherwise it has only moved."""
    lasts_s = CHALLENGE_PERIODS * owner.period_s
    if owner.challenged_at is None or context.now - owner.challenged_at > lasts_s:
        owner.challenged_at = context.now
    if owner.card.address == context.address or owner.heard_at > owner.challenged_at:
        context.send(card.address, Refuse(owner.card.address))
    else:
        context.send(card.address, Refer(context.address))
