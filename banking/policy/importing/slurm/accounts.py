"""Builds classes from associations.

Slurm weighs an account's users against its sub-accounts, and work runs only in leaf classes. So
where an account has both, its users get a leaf of their own, with the sum of their shares.
"""

from dataclasses import dataclass, field

from rackbank.banking.policy.importing.draft import Draft, ImportRemarks
from rackbank.banking.policy.importing.numbers import set_bounds
from rackbank.banking.policy.importing.slurm.associations import ROOT, Association
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import BadInput, quoted


@dataclass(slots=True, eq=False)
class _Account:
    """A Slurm account, with its own association, its users' associations and its sub-accounts."""

    own: Association
    users: list[Association] = field(default_factory=list)
    """A user has one association for each partition."""
    children: list["_Account"] = field(default_factory=list)

    def users_share(self) -> float:
        shares: dict[str, float] = {}
        for each in self.users:
            share = 1.0 if each.share is None else each.share
            shares[each.user] = max(share, shares.get(each.user, 0.0))
        return sum(shares.values())


def build(associations: list[Association], diagnostics: ImportRemarks) -> Draft:
    """Builds the tree of classes, and returns its root."""
    accounts = _link_accounts(associations, diagnostics)
    top, root = accounts[ROOT], Draft(ROOT, ROOT, 1)
    if top.own.cpus_max is not None:
        diagnostics.leave_out("GrpTRES of root")
    # A file that names no users at all says nothing about who may run work.
    names_users = any(each.users for each in accounts.values())
    leaves: list[tuple[_Account, Draft]] = []
    unreached = dict.fromkeys(accounts.values())
    # Not by recursion: accounts whose share is `parent` add no level, so no limit bounds them.
    pending = [(top, root)]
    while pending:
        account, parent = pending.pop()
        del unreached[account]
        container, leaf = _add_account(account, parent, diagnostics)
        leaves += [(account, leaf)] if leaf else []
        pending += [(child, container) for child in reversed(account.children)]
    if in_cycle := next(iter(unreached), None):
        raise diagnostics.fault(
            in_cycle.own.line,
            f"the parents of {quoted(in_cycle.own.account)} run in a circle; lead them to root",
        )
    if not root.children:
        raise BadInput(
            f"{diagnostics.source}: there is no account but root; add one, and list it again"
        )
    for account, leaf in leaves if names_users else ():
        _set_users(account, leaf, diagnostics)
    return root


def _link_accounts(
    associations: list[Association], diagnostics: ImportRemarks
) -> dict[str, _Account]:
    """Links the associations into accounts, keyed by name in lower case as in Slurm."""
    accounts: dict[str, _Account] = {}
    for each in associations:
        if not each.user:
            name = each.account.lower()
            earlier = accounts.setdefault(name, _Account(each)).own
            if name != ROOT and _settings(earlier) != _settings(each):
                raise diagnostics.fault(
                    each.line,
                    f"the account {quoted(each.account)} differs from that on line {earlier.line}; "
                    "give it once",
                )

    def account_named(name: str, line: int) -> _Account:
        if (key := name.lower()) not in accounts:
            accounts[key] = _Account(Association(line, name, "", "", 1.0, None, False))
            if key != ROOT:
                accounts[ROOT].children.append(accounts[key])
                diagnostics.warn(
                    "parents have no row",
                    line,
                    f"{quoted(name)} has no row of its own, so it is put at the top with share 1",
                )
        return accounts[key]

    top = account_named(ROOT, 1)
    for account in [each for each in accounts.values() if each is not top]:
        account_named(account.own.parent or ROOT, account.own.line).children.append(account)
    for each in associations:
        # Slurm makes this one by itself, and root may run work in any class.
        if each.user and (each.account.lower(), each.user) != (ROOT, ROOT):
            if not (owner := accounts.get(each.account.lower())):
                raise diagnostics.fault(
                    each.line,
                    f"the account {quoted(each.account)} has no row of its own to give its share; "
                    "add one, or correct the name",
                )
            owner.users.append(each)
    return accounts


def _settings(own: Association) -> tuple[object, ...]:
    return own.parent.lower() or ROOT, own.share, own.cpus_max


def _add_account(
    account: _Account, parent: Draft, diagnostics: ImportRemarks
) -> tuple[Draft, Draft | None]:
    """Adds an account's classes. Returns the class for its sub-accounts, and any leaf for its
    users."""
    own, name = account.own, quoted(account.own.account)
    cap = None if own.cpus_max is None else Amount(own.cpus_max)

    def add(above: Draft, title: str, share: float, high: Amount | None) -> Draft:
        draft = diagnostics.add_class(above, title, own.account, own.line)
        draft.share = share
        set_bounds(draft, None, high, diagnostics)
        return draft

    if own.account.lower() == ROOT:
        container = parent
    elif own.share is None:
        leaf = None
        if account.users or not account.children:
            leaf = add(parent, own.account, account.users_share() if account.users else 1.0, cap)
        effects = ["its sub-accounts move up a level"] if account.children else []
        effects += ["are not under its limit on CPUs"] if account.children and cap else []
        effects += [f"its class gets a share of {leaf.share:g}, for its users"] if leaf else []
        text = f"{name} takes its parent's share, so {' and '.join(effects)}"
        diagnostics.warn("accounts take their parent's share", own.line, text)
        return parent, leaf
    else:
        container = add(parent, own.account, own.share, cap)
        if not account.children:
            return container, container
    if not account.users:
        return container, None
    leaf = add(container, "users", account.users_share(), None)
    leaf.is_added = True
    diagnostics.warn(
        "accounts have a class added for their users",
        own.line,
        f"work runs only in leaves, so the users of {name} get a class of their own beneath it",
    )
    return container, leaf


def _set_users(account: _Account, leaf: Draft, diagnostics: ImportRemarks) -> None:
    for each in account.users:
        leaf.own_users[each.user] = each.is_default or leaf.own_users.get(each.user, False)
    leaf.users = list(leaf.own_users)
    if len(leaf.users) > 1 and any(each.share is not None for each in account.users):
        diagnostics.leave_out("shares among an account's users")
