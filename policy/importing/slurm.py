"""Turns Slurm's accounts and users, as `sacctmgr.py` has read them, into a tree of classes.

An account that can have users gets the template `{user}`, and a user with a share or a limit of
their own gets an exception to it. As in Slurm, users are weighed against the sub-accounts beside
them. Where a policy's limits leave no room for a template, an account's users share one leaf.
A newcomer is admitted to a template by the Unix group that has the account's name.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass, field

from rackbank.common.errors import BadInput, quoted
from rackbank.policy.classes import CpuAmount
from rackbank.policy.file import CLASSES_MAX
from rackbank.policy.importing.draft import DraftBuilder, DraftClass, parse_number, set_bounds
from rackbank.policy.owners import PART_BYTES_MAX, USER, encode_part
from rackbank.policy.templates import CLASS_NAME_BYTES_MAX, LEVELS_MAX

ROOT = "root"
_USE_PARENT = "parent", "2147483647"
"""A table has the word `parent`, and a dump may have the number that stands for it."""
_UNSET = "", "-1", "4294967295"
SHARE_KEYS = "share", "shares", "rawshares", "fairshare"
"""In order of preference: beside RawShares, sshare's FairShare is a measure of past usage."""
_DEFAULT_KEYS = "defaultaccount", "defacct"
NEEDED_KEYS = {*SHARE_KEYS, *_DEFAULT_KEYS, "grptres", "grpcpus"}
_DESCRIPTIVE_KEYS = {"description", "descr", "organization", "org", "comment", "id", "lineage"}
_GROUP_NAME = re.compile(r"[A-Za-z_][\w.-]*")
"""A policy would take a number for a group's id, and some other characters for a glob."""
_RENAMING_BYTES = 6
"""The most by which a part of a name grows when it is made valid and unique."""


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
    partition: str = ""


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
    is_default = any(values.get(key, "").lower() == account.lower() for key in _DEFAULT_KEYS)
    user = user and builder.check_login(line, user)
    partition = values.get("partition", "").lower()
    return Association(line, account, user, parent, share, cpus_max, is_default, partition)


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
        if name in ("cpu", "1"):  # Slurm's database knows it by its id.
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

    name_bytes: int = 0
    """At least the length of its class's name."""

    def by_user(self) -> dict[str, list[Association]]:
        found: dict[str, list[Association]] = {}
        for each in self.users:
            found.setdefault(each.user, []).append(each)
        return found

    def user_shares(self) -> tuple[float, dict[str, float]]:
        """The share for a newcomer, and each user's, which is their largest in any partition.

        Slurm's default is 1. But a site that gives everyone 100 would give a newcomer that too.
        """
        stated = {
            user: max((each.share for each in rows if each.share is not None), default=None)
            for user, rows in self.by_user().items()
        }
        counts = Counter(filter(None, stated.values()))
        usual = 1.0 if 1 in counts or counts.total() == len(counts) else counts.most_common()[0][0]
        return usual, {user: usual if share is None else share for user, share in stated.items()}

    def users_share(self) -> float:
        return sum(self.user_shares()[1].values())

    @property
    def fits_template(self) -> bool:
        return self.name_bytes + len("/") + PART_BYTES_MAX + len("~") <= CLASS_NAME_BYTES_MAX


def build_tree(
    associations: list[Association],
    half_life: str | None,
    builder: DraftBuilder,
    *,
    lists_all_users: bool = True,
) -> DraftClass:
    """Builds the tree of classes, and returns its root."""
    accounts = _link_accounts(associations, builder)
    top, root = accounts[ROOT], DraftClass(ROOT, ROOT, 1)
    if top.own.cpus_max is not None:
        builder.note_unsupported("GrpTRES of root")
    # A file that names no users at all says nothing about who may run work.
    names_users = lists_all_users and any(each.users for each in accounts.values())
    open_to_users = sum(bool(each.users or not each.children) for each in accounts.values())
    with_templates = len(accounts) - (not top.users) + open_to_users <= CLASSES_MAX
    user_classes: list[tuple[_Account, DraftClass]] = []  # Accounts, and the class for their users.
    unreached = dict.fromkeys(accounts.values())
    # Not by recursion: accounts whose share is `parent` add no level, so no limit bounds them.
    pending = [(top, root, 0)]
    while pending:
        account, parent, parent_bytes = pending.pop()
        del unreached[account]
        own_bytes = len(account.own.account.encode(errors="replace")) + _RENAMING_BYTES
        account.name_bytes = parent_bytes + len("/") + own_bytes
        container, user_class = _add_account(account, parent, with_templates, builder)
        user_classes += [(account, user_class)] if user_class else []
        name_bytes = parent_bytes if container is parent else account.name_bytes
        pending += [(child, container, name_bytes) for child in reversed(account.children)]
    if in_cycle := next(iter(unreached), None):
        message = f"the parents of {quoted(in_cycle.own.account)} run in a circle"
        raise builder.error(in_cycle.own.line, f"{message}; lead them to root")
    if not root.children:
        remedy = "add one, and list it again"
        raise BadInput(f"{builder.source}: there is no account but root; {remedy}")
    for account, user_class in user_classes if names_users else ():
        for each in account.users:
            was_default = user_class.own_users.get(each.user, False)
            user_class.own_users[each.user] = each.is_default or was_default
        user_class.users = list(user_class.own_users)
    _add_templates(user_classes, with_templates, builder)
    _set_half_life(root, half_life)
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
    account: _Account, parent: DraftClass, with_templates: bool, builder: DraftBuilder
) -> tuple[DraftClass, DraftClass | None]:
    """Adds an account's classes. Returns its sub-accounts' parent, and any class for its users."""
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
        if not account.children or (account.users and with_templates and account.fits_template):
            return container, container
    if not account.users:
        return container, None
    leaf = add(container, "users", account.users_share(), None)
    leaf.is_synthetic = True
    text = f"the users of {name} get a class of their own beneath it, with the sum of their shares"
    builder.warn("accounts have a class added for their users", own.line, text)
    return container, leaf


def _add_templates(
    user_classes: list[tuple[_Account, DraftClass]], with_templates: bool, builder: DraftBuilder
) -> None:
    """Adds every template, and then the exceptions, which are the first to go if room runs out."""
    templates = []
    for account, user_class in user_classes:
        own = account.own
        if with_templates and account.fits_template and user_class.level < LEVELS_MAX:
            templates.append(
                (account, user_class, builder.add_class(user_class, USER, own.account, own.line))
            )
        else:
            cause = f"a policy's limits leave no room for a template beneath {quoted(own.account)}"
            builder.warn("accounts have no template", own.line, f"{cause}, so it is one class")
    for account, user_class, template in templates:
        template.is_per_user = True
        # Slurm's list goes stale with the first newcomer, and the directory doesn't.
        if (
            user_class.users
            and (name := account.own.account) != ROOT
            and _GROUP_NAME.fullmatch(name)
        ):
            user_class.groups = [name]
        _add_exceptions(account, user_class, template, builder)


def _add_exceptions(
    account: _Account, user_class: DraftClass, template: DraftClass, builder: DraftBuilder
) -> None:
    """Adds a class for each user whose share or limit isn't the template's."""
    own, by_user = account.own, account.by_user()
    template.share, shares = account.user_shares()
    caps = {
        user: _total_limit(rows)
        for user, rows in by_user.items()
        if all(each.cpus_max is not None for each in rows)
    }
    if any(each.cpus_max is not None and each.user not in caps for each in account.users):
        builder.note_unsupported("GrpTRES of a user in one partition")
    if len(caps) == len(by_user) > 1 and len({*caps.values()}) == 1:
        set_bounds(template, None, caps.popitem()[1], builder)
        caps.clear()
    users = [user for user, share in shares.items() if share != template.share or user in caps]
    if len(users) > builder.classes_left:
        cause = f"a policy has at most {CLASSES_MAX:,} tables"
        effect = f"the users of {quoted(own.account)} lose their own shares and limits"
        builder.warn("accounts lose their users' shares", own.line, f"{cause}, so {effect}")
        return
    for user in users:
        draft = builder.add_class(user_class, encode_part(user), own.account, by_user[user][0].line)
        draft.share, draft.is_per_user = shares[user], True
        set_bounds(draft, None, caps.get(user), builder)


def _total_limit(rows: list[Association]) -> CpuAmount:
    """Slurm counts a user's CPUs apart in each partition, so the limits add up."""
    ascending = sorted(rows, key=lambda each: each.cpus_max or 0.0)
    return CpuAmount(sum({each.partition: each.cpus_max or 0.0 for each in ascending}.values()))


def _set_half_life(parent: DraftClass, half_life: str | None) -> None:
    """Slurm counts past use at every level, and a `half_life` holds for one."""
    for child in parent.children:
        parent.half_life = half_life
        _set_half_life(child, half_life)
