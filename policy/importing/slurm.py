"""Turns Slurm's accounts and users, as `sacctmgr.py` has read them, into a tree of classes.

Slurm weighs an account's users against its sub-accounts, and in rackbank work runs only in leaf
classes. So where an account has both, its users get a leaf of their own, with the sum of their
shares.
"""

import functools
import re
from dataclasses import dataclass, field

from rackbank.common.errors import BadInput, quoted
from rackbank.policy.classes import CpuAmount
from rackbank.policy.importing.draft import DraftBuilder, DraftClass, parse_number, set_bounds

ROOT = "root"
_USE_PARENT = "parent", "2147483647"
"""A table has the word `parent`, and a dump may have the number that stands for it."""
_UNSET = "", "-1", "4294967295"
SHARE_KEYS = "share", "shares", "rawshares", "fairshare"
"""In order of preference: beside RawShares, sshare's FairShare is a measure of past usage."""
_DEFAULT_KEYS = "defaultaccount", "defacct"
NEEDED_KEYS = {*SHARE_KEYS, *_DEFAULT_KEYS, "grptres", "grpcpus"}
_DESCRIPTIVE_KEYS = {"description", "descr", "organization", "org", "comment", "id", "lineage"}


@dataclass(slots=True)
class Association:
    """Slurm's record of an account, or of a user in an account: one line of a dump or a table."""

    line: int
    account: str
    user: str
    """Empty for the account's own association."""
    parent: str
    share: float | None
    """None for `Fairshare=parent`."""
    cpus_max: float | None
    is_default: bool
    """Whether the account is the user's default."""


@functools.lru_cache(maxsize=256)
def column_key(title: str) -> str:
    return re.sub(r"[\s_]", "", title.lower())


def parse_association(
    line: int, account: str, user: str, parent: str, settings: dict[str, str], builder: DraftBuilder
) -> Association:
    """`settings` is keyed by column title, as the file spells it."""
    builder.check_length(line, max(account, parent, key=len))
    values = {column_key(title): value for title, value in settings.items()}
    for title, value in settings.items():
        key = column_key(title)
        if value and key not in NEEDED_KEYS and key not in _DESCRIPTIVE_KEYS:
            builder.note_unsupported(title)
    text = next((values[key] for key in SHARE_KEYS if key in values), "").lower()
    text = "1" if text in _UNSET else text
    with builder.at(line):
        share = None if text in _USE_PARENT else _whole_number(text, "the share")
        cpus_max = _cpus_max(values, builder)
    if user and cpus_max is not None:
        builder.note_unsupported("GrpTRES of users")
    is_default = any(values.get(key, "").lower() == account.lower() for key in _DEFAULT_KEYS)
    user = user and builder.check_login(line, user)
    return Association(line, account, user, parent, share, cpus_max, is_default)


def _whole_number(text: str, setting: str) -> float:
    # Slurm has no fractions, so 1.000 could be a spreadsheet's one or its thousand.
    if not re.fullmatch(r"\+?[0-9]++(?:\.00?)?", text):
        raise BadInput(f"{setting} {quoted(text)} won't do; write a whole number, in digits alone")
    return parse_number(text, setting)


def _cpus_max(values: dict[str, str], builder: DraftBuilder) -> float | None:
    text = values.get("grpcpus", "")
    for term in filter(str.strip, values.get("grptres", "").split(",")):
        name, equals, value = (each.strip() for each in term.lower().partition("="))
        if not equals and name not in _UNSET and not name.endswith("+"):
            raise BadInput(f"GrpTRES {quoted(values['grptres'])} won't do; write it as cpu=64")
        if name == "cpu":
            text = value
        elif equals:
            builder.note_unsupported(f"{name} in GrpTRES")
    if text in _UNSET:
        return None
    scale = 1024 if text[-1] == "k" else 1
    return scale * _whole_number(text.removesuffix("k"), "the limit on CPUs")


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


def build_tree(associations: list[Association], builder: DraftBuilder) -> DraftClass:
    """Builds the tree of classes, and returns its root."""
    accounts = _link_accounts(associations, builder)
    top, root = accounts[ROOT], DraftClass(ROOT, ROOT, 1)
    if top.own.cpus_max is not None:
        builder.note_unsupported("GrpTRES of root")
    # A file that names no users at all says nothing about who may run work.
    names_users = any(each.users for each in accounts.values())
    leaves: list[tuple[_Account, DraftClass]] = []
    unreached = dict.fromkeys(accounts.values())
    # Not by recursion: accounts whose share is `parent` add no level, so no limit bounds them.
    pending = [(top, root)]
    while pending:
        account, parent = pending.pop()
        del unreached[account]
        container, leaf = _add_account(account, parent, builder)
        leaves += [(account, leaf)] if leaf else []
        pending += [(child, container) for child in reversed(account.children)]
    if in_cycle := next(iter(unreached), None):
        message = f"the parents of {quoted(in_cycle.own.account)} run in a circle"
        raise builder.error(in_cycle.own.line, f"{message}; lead them to root")
    if not root.children:
        remedy = "add one, and list it again"
        raise BadInput(f"{builder.source}: there is no account but root; {remedy}")
    for account, leaf in leaves if names_users else ():
        _set_users(account, leaf, builder)
    return root


def _link_accounts(associations: list[Association], builder: DraftBuilder) -> dict[str, _Account]:
    """Links the associations into accounts, keyed by name in lower case as in Slurm."""
    accounts: dict[str, _Account] = {}
    for each in associations:
        if not each.user:
            name = each.account.lower()
            earlier = accounts.setdefault(name, _Account(each)).own
            if name != ROOT and _settings(earlier) != _settings(each):
                problem = f"differs from that on line {earlier.line}; give it once"
                raise builder.error(each.line, f"the account {quoted(each.account)} {problem}")

    def account_named(name: str, line: int) -> _Account:
        if (key := name.lower()) not in accounts:
            accounts[key] = _Account(Association(line, name, "", "", 1.0, None, False))
            if key != ROOT:
                accounts[ROOT].children.append(accounts[key])
                effect = "has no row of its own, so it is put at the top with share 1"
                builder.warn("parents have no row", line, f"{quoted(name)} {effect}")
        return accounts[key]

    top = account_named(ROOT, 1)
    for account in [each for each in accounts.values() if each is not top]:
        account_named(account.own.parent or ROOT, account.own.line).children.append(account)
    for each in associations:
        # Slurm makes this one by itself, and root may run work in any class.
        if each.user and (each.account.lower(), each.user) != (ROOT, ROOT):
            if not (owner := accounts.get(each.account.lower())):
                problem = "has no row of its own to give its share; add one, or correct the name"
                raise builder.error(each.line, f"the account {quoted(each.account)} {problem}")
            owner.users.append(each)
    return accounts


def _settings(own: Association) -> tuple[object, ...]:
    return own.parent.lower() or ROOT, own.share, own.cpus_max


def _add_account(
    account: _Account, parent: DraftClass, builder: DraftBuilder
) -> tuple[DraftClass, DraftClass | None]:
    """Adds an account's classes. Returns its sub-accounts' parent, and any leaf for its users."""
    own, name = account.own, quoted(account.own.account)
    cap = None if own.cpus_max is None else CpuAmount(own.cpus_max)

    def add(above: DraftClass, title: str, share: float, high: CpuAmount | None) -> DraftClass:
        draft = builder.add_class(above, title, own.account, own.line)
        draft.share = share
        set_bounds(draft, None, high, builder)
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
        builder.warn("accounts take their parent's share", own.line, text)
        return parent, leaf
    else:
        container = add(parent, own.account, own.share, cap)
        if not account.children:
            return container, container
    if not account.users:
        return container, None
    leaf = add(container, "users", account.users_share(), None)
    leaf.is_synthetic = True
    text = f"work runs only in leaves, so the users of {name} get a class of their own beneath it"
    builder.warn("accounts have a class added for their users", own.line, text)
    return container, leaf


def _set_users(account: _Account, leaf: DraftClass, builder: DraftBuilder) -> None:
    for each in account.users:
        leaf.own_users[each.user] = each.is_default or leaf.own_users.get(each.user, False)
    leaf.users = list(leaf.own_users)
    if len(leaf.users) > 1 and any(each.share is not None for each in account.users):
        builder.note_unsupported("shares among an account's users")
