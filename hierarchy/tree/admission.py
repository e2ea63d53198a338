"""A manager's answer to a member that asks to join at or beneath its domain."""

from dataclasses import replace
from itertools import islice

from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.tree.lineage import TreeView, next_count
from rackbank.hierarchy.tree.roster import Child
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.messages import Join, Refer, Refuse, Welcome, Yield

PEERS_OFFERED = 3
CHALLENGE_PERIODS = 4
"""A join under a taken name that comes this long after the first starts the dispute again."""


def admit(view: TreeView, clock: MemberClock, outbox: MemberOutbox, seat: Seat, join: Join) -> None:
    """Answers a `Join` as the manager of a seat: accepts the sender as a child, or says why not."""
    own, joiner, children = view.settings.address, join.claim.card, seat.roster
    child = children.new_child(joiner)
    incumbent = children.children.get(child.key)
    holds_seat = join.top == seat.depth + 1
    if incumbent and not incumbent.gone and incumbent.card.address != joiner.address:
        current = incumbent.card.address
        if child.domain is None:
            outbox.send(joiner.address, _dispute_name(own, clock.now, incumbent))
            return
        if not holds_seat:
            outbox.send(joiner.address, Refer(current))
            return
        # Two managers of one domain. This member keeps its own, as its higher seats rest on it.
        wins = current != own and join.claim.beats(incumbent.claim(clock.now))
        winner, loser = (joiner.address, current) if wins else (current, joiner.address)
        outbox.send(loser, Yield(seat.depth + 1, winner, max(incumbent.term, join.claim.term)))
        if not wins:
            return
    if incumbent is None and not children.make_room():
        outbox.log("too_many_children", warning=True, domain=seat.domain, refused=joiner.name)
        return

    child.members = 0  # A seat that was only offered must not outweigh a seat that is held.
    if holds_seat:
        child.members, child.term = join.claim.members, join.claim.term
        seat.raise_term(join.term_floor)
    if incumbent:
        _carry_over(incumbent, child, holds_seat=holds_seat)
    peers = tuple(each.card.address for each in islice(children.others(), PEERS_OFFERED))
    children.add(child)
    child.lineage = view.ancestors.digest(seat.depth)
    accepted = Welcome(seat.depth, seat.post, child.term, peers, child.card.incarnation)
    outbox.send(joiner.address, accepted)
    outbox.send(joiner.address, view.ancestors.message(seat.depth))


def _dispute_name(own_address: str, now: float, owner: Child) -> Refuse | Refer:
    """Answers a join under a live child's name, from another address.

    If the owner of the name reports again, the newcomer is a duplicate. Otherwise the owner has
    only moved, and the newcomer is told to retry until the old address counts as dead.
    """
    lasts_s = CHALLENGE_PERIODS * owner.period_s
    if owner.challenged_at is None or now - owner.challenged_at > lasts_s:
        owner.challenged_at = now
    if owner.card.address == own_address or owner.heard_at > owner.challenged_at:
        return Refuse(owner.card.address)
    return Refer(own_address)


def _carry_over(incumbent: Child, child: Child, *, holds_seat: bool) -> None:
    """Gives a child what is still true of the child that it replaces."""
    joiner = child.card
    if incumbent.gone != "dead":
        child.tally = incumbent.tally  # The work keeps running while agents and seats change.
    child.summary = incumbent.summary
    if child.domain:
        kept_seat = holds_seat and incumbent.card.address == joiner.address
        child.term = max(child.term, incumbent.term if kept_seat else next_count(incumbent.term))
        child.sample, child.sample_tenure = incumbent.sample, incumbent.sample_tenure
    for known in (incumbent.card, *(each.card for each in incumbent.sample)):
        if known.name == joiner.name:
            is_same_process = (known.pid, known.address) == (joiner.pid, joiner.address)
            floor = known.incarnation if is_same_process else next_count(known.incarnation)
            child.card = replace(joiner, incarnation=max(floor, joiner.incarnation))
            return
