"""What must hold after every step of a simulated member, whatever has gone wrong."""

import math
import operator
from collections import Counter


class Invariants:
    """Checks terms, tickets and stored policies after each event that a member handles."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._held = {}
        """By member and domain: the last seat that it had there, and that seat's term."""
        self._division = {}
        self.highest_terms = Counter()
        self.acknowledged = []
        """Policies that an `apply` has confirmed."""
        self.unreliable = set()
        """Members whose disks take no writes, so that they may restart without the last terms."""
        self.steps = 0
        cluster.members.after_step = self._after_step

    def forget(self, name):
        """Stops checking a member's earlier terms, of which the member has lost its record."""
        self._held = {key: held for key, held in self._held.items() if key[0] != name}
        self.highest_terms.clear()

    def _after_step(self, agent):
        self.steps += 1
        for domain, seat in agent.member.seats.items() if agent.member else ():
            self._terms_only_rise((agent.host.name, domain), seat)
            self._tickets_are_conserved((agent.host.name, domain), seat)
        self.no_acknowledged_policy_is_lost()

    def _terms_only_rise(self, key, seat):
        seat_before, term_before = self._held.get(key, (None, 0))
        if key[0] in self.unreliable and seat is not seat_before:
            term_before = 0
        assert seat.term >= term_before + (seat is not seat_before), f"{key}: the term fell"
        self._held[key] = seat, seat.term
        if key[0] in self.unreliable:
            return
        self.highest_terms[seat.domain] = max(self.highest_terms[seat.domain], seat.term)

    def _tickets_are_conserved(self, key, seat):
        """Children never hold more than was divided, and at a division they hold all of it."""
        allocations = [
            child.allocation for child in seat.children.by_key.values() if child.allocation
        ]
        before, revision = self._division.get(key, ([], None))
        self._division[key] = allocations, seat.children.revision
        if len(before) == len(allocations) and all(map(operator.is_, before, allocations)):
            return
        # Or else a child may have gone since, and its tickets with it until the next division.
        just_divided = revision == seat.children.revision and not {*map(id, before)} >= {
            *map(id, allocations)
        }
        for name in {name for each in allocations for name in each.tickets}:
            held = math.fsum(each.tickets.get(name, 0) for each in allocations)
            divided = seat.divided.tickets.get(name, 0)
            assert held <= divided * (1 + 1e-9), f"{key} made tickets for {name}"
            assert held >= divided * (1 - 1e-9) or not just_divided, f"{key} lost {name}'s tickets"

    def no_acknowledged_policy_is_lost(self):
        agents = self._cluster.members.agents.values()
        for policy in self.acknowledged:
            assert any(policy in agent.documents for agent in agents), f"{policy.title} is lost"
