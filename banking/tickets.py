"""Ticket banking: how a manager divides each class's tickets among its children, once a period.

A ticket is a claim on CPU. The six steps follow Li and Parker, "Cluster Resource Management: A
Scalable Approach", which names the steps and gives no formulas. Their net effect here is
proportional response:

    tickets = ask × granted / Σ asks

In the paper, step 1 takes back only the tickets that a child didn't use. Step 2 then sets every
holding to the child's ask, so neither the old holding nor the usage could affect the result. Here
step 1 takes back all tickets, and a manager needs nothing from the period before. Usage counts only
through the asks.

Each child also gets an *offset*, such that its tickets count only for changes from what it uses now
(see `node_plan`).

Sums nest, so a deep tree gives what one manager would. Every sum is `math.fsum`, so the order of
the children doesn't matter either.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rackbank.banking.reports import Allocation, UsageReport

_NO_ROW = 0.0, 0.0, 0.0, 0.0
_Columns = tuple[list[Allocation], list[float], list[float], list[float]]
"""For one class, by child: its allocation, its ask, the CPUs that it starts from, its capacity."""


@dataclass(slots=True)
class TicketAccount:
    """One class's tickets at one manager: the children's holdings, and the manager's balance."""

    tickets: list[float]
    """By child."""
    balance: float = 0.0
    held: float = field(init=False)
    """The sum of `tickets`."""

    def __post_init__(self) -> None:
        self.held = math.fsum(self.tickets)


def deposit(granted: float, children: int) -> TicketAccount:
    """Step 1: all of the class's tickets go to its account, and the children hold none."""
    return TicketAccount([0.0] * children, granted)


def reallocate(account: TicketAccount, asks: Sequence[float]) -> None:
    """Step 2: each child gets what it asks, even if that overdraws the account."""
    _move(account, list(asks))


def compare(account: TicketAccount, granted: float) -> None:
    """Step 3: if the class is over-allocated, every child gives back in proportion to its ask."""
    if account.held > granted:
        kept = granted / account.held
        _move(account, [tickets * kept for tickets in account.tickets])


def settle(account: TicketAccount, granted: float) -> None:
    """Step 4: withdraw or deposit until the account and the children hold exactly the grant."""
    # Assigned outright: adding the difference would lose a tiny grant beside a large balance.
    account.balance = max(0.0, granted - account.held)


def reward(account: TicketAccount, asks: Sequence[float], capacities: Sequence[float]) -> None:
    """Step 5: pay the balance out in proportion to the asks, which favour needy children by k."""
    basis = asks if any(asks) else capacities if any(capacities) else [1.0] * len(asks)
    total, balance = math.fsum(basis), account.balance
    paid = zip(account.tickets, basis, strict=True)
    _move(account, [tickets + balance * (part / total) for tickets, part in paid])


def clear(account: TicketAccount, granted: float) -> None:
    """Step 6: close the account, which must hold no more than rounding error."""
    assert math.isclose(account.held, granted, rel_tol=1e-9, abs_tol=1e-30), account
    account.balance = 0.0


def bank_tickets(granted: float, asks: Sequence[float], capacities: Sequence[float]) -> list[float]:
    """Divides one class's `granted` tickets among one or more children."""
    account = deposit(granted, len(asks))
    reallocate(account, asks)
    compare(account, granted)
    settle(account, granted)
    reward(account, asks, capacities)
    clear(account, granted)
    return account.tickets


def _move(account: TicketAccount, tickets: list[float]) -> None:
    """Sets the children's tickets, and books the difference to the balance."""
    held = math.fsum(tickets)
    account.balance += account.held - held
    account.tickets, account.held = tickets, held


def divide_allocation(granted: Allocation, reports: Sequence[UsageReport]) -> list[Allocation]:
    """Divides a manager's allocation among its children, and returns their parts in order."""
    allocations = [Allocation(granted.cluster_capacity, {}, {}, {}, {}, {}) for _ in reports]
    _divide_tickets(granted, reports, allocations)
    if granted.quotas:
        _divide_quotas(granted, reports, allocations)
    return allocations


def _divide_tickets(
    granted: Allocation, reports: Sequence[UsageReport], allocations: Sequence[Allocation]
) -> None:
    # Each class is banked among the children where it is active, so the cost follows the
    # reports' size, and not classes × children.
    active: defaultdict[str, _Columns] = defaultdict(lambda: ([], [], [], []))
    for allocation, report in zip(allocations, reports, strict=True):
        steps, capacity = report.steps, report.capacity
        for name, load in report.loads.items():
            parts, asks, starts, capacities = active[name]
            parts.append(allocation)
            asks.append(load[2])
            starts.append(steps.get(name, _NO_ROW)[0])
            capacities.append(capacity)

    for name, total in granted.tickets.items():
        parts, asks, starts, capacities = active.get(name) or (
            list(allocations),
            [0.0] * len(reports),
            [report.steps.get(name, _NO_ROW)[0] for report in reports],
            [report.capacity for report in reports],
        )
        tickets = bank_tickets(total, asks, capacities)
        for part, amount in zip(parts, tickets, strict=True):
            part.tickets[name] = amount
        if shares := granted.shares.get(name):
            for part in parts:
                part.shares[name] = shares
        if name in granted.offsets:
            per_ticket = (granted.offsets[name] - math.fsum(starts)) / total if total else 0.0
            for part, start, amount in zip(parts, starts, tickets, strict=True):
                part.offsets[name] = start + per_ticket * amount


def _divide_quotas(
    granted: Allocation, reports: Sequence[UsageReport], allocations: Sequence[Allocation]
) -> None:
    claiming: defaultdict[str, list[int]] = defaultdict(list)
    for child, report in enumerate(reports):
        for name in report.quota_claims:
            claiming[name].append(child)

    for name, (quota, mean_cost) in granted.quotas.items():
        claims = {child: reports[child].quota_claims[name] for child in claiming[name]}
        # Pods' requests can't be cut, so only the rest is divided.
        least = {child: reports[child].requests.get(name, 0.0) for child in claims}
        quota = max(0.0, quota - math.fsum(least.values()))
        beyond = {child: max(0.0, claim[0] - least[child]) for child, claim in claims.items()}
        claimed = math.fsum(beyond.values())
        asked = math.fsum([claim[2] for claim in claims.values()])
        # A cut is in proportion to the claims, and a rise goes where the class can use it.
        kept, rise = (quota / claimed, 0.0) if claimed > quota else (1.0, quota - claimed)
        terms = granted.quota_terms.get(name)
        for child, (_, _, ask, _) in claims.items():
            part = ask / asked if asked else 1 / len(claims)
            cpus = least[child] + beyond[child] * kept + rise * part
            allocations[child].quotas[name] = cpus, mean_cost
            if terms:
                allocations[child].quota_terms[name] = terms[0] * part, terms[1] * part, terms[2]
