"""`DraftClass`, the tree that every importer builds, and how it is written as a policy file."""

import itertools
import re
import textwrap
from dataclasses import dataclass, field, replace
from decimal import Decimal

import tomlkit
from tomlkit.items import Array, Item, Trivia

from rackbank.common.errors import BadInput, listed, quoted
from rackbank.common.text import Diagnostics, FilePosition
from rackbank.policy import file
from rackbank.policy.classes import CpuAmount
from rackbank.policy.file import CLASSES_MAX
from rackbank.policy.owners import USER, is_name_part
from rackbank.policy.templates import CLASS_NAME_BYTES_MAX, LEVELS_MAX

UNSUPPORTED_NAMED_MAX = 40
NUMBER_MAX = 1e19
"""Above Java's largest long, which YARN's files use for "no limit"."""
NUMBER = r"\+?(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?+"
_SUPERUSER = "root", "0"
"""Root is never matched: whoever logs in to repair a node must not be held to a class's share."""
_WIDTH = 100
_ABOUT_TEMPLATES = (
    f"Each {USER} table gives every user of its account a class. Where an account lists its "
    "users, it is also open to the Unix group of its name, so a newcomer in that group needs no "
    "change here. Correct `groups` wherever the lab's group has another name."
)


@dataclass(slots=True, eq=False)
class DraftClass:
    """A class being imported: one YARN queue or Slurm account, not yet given a valid class name."""

    name: str
    """The last part of the name, as the source file has it. It may be any text."""
    origin: str
    """The scheduler's full name for the queue or account, such as root.a.b."""
    where: FilePosition
    level: int = 0
    share: float = 1.0
    min: CpuAmount | None = None
    max: CpuAmount | None = None
    users: list[str] | None = None
    groups: list[str] | None = None
    own_users: dict[str, bool] = field(default_factory=dict)
    """The users listed for this class itself, each with whether it is their default account."""
    is_synthetic: bool = False
    """Whether the importer made the class up. If so, it gives way to a sibling of the same name."""
    is_per_user: bool = False
    """Whether the class is the template `{user}` or an exception to it. Its name is then valid."""
    half_life: str | None = None
    children: list["DraftClass"] = field(default_factory=list)

    @property
    def takes_work(self) -> bool:
        """Whether users can name the class for their work: it is a leaf, or has a template."""
        return not self.children or any(each.is_per_user for each in self.children)


class DraftBuilder(Diagnostics):
    """Makes the draft classes of one import, within a policy's limits, and collects warnings."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._unsupported: set[str] = set()
        self.classes_left = CLASSES_MAX

    def add_class(
        self, parent: DraftClass, name: str, origin: str, where: FilePosition
    ) -> DraftClass:
        """Every class is made here, so that the limits stop a reader before it has run far."""
        self.check_length(where, name)
        self.classes_left -= 1
        if self.classes_left < 0:
            message = f"more classes than the limit of {CLASSES_MAX:,}; merge or drop some"
            raise self.error(where, message)
        if parent.level == LEVELS_MAX:
            message = f"lies deeper than the limit of {LEVELS_MAX} levels; flatten the tree"
            raise self.error(where, f"{quoted(origin)} {message}")
        parent.children.append(child := DraftClass(name, origin, where, parent.level + 1))
        return child

    def check_length(self, where: FilePosition, name: str) -> None:
        if len(name.encode(errors="replace")) > CLASS_NAME_BYTES_MAX:
            limit = f"a class name's limit of {CLASS_NAME_BYTES_MAX} bytes"
            raise self.error(where, f"{quoted(name)} is longer than {limit}; shorten it")

    def note_unsupported(self, setting: str) -> None:
        """Records a setting that a policy has no equivalent for. One warning lists them all."""
        is_plain = setting.isprintable() and len(setting) <= 80
        self._unsupported.add(setting if is_plain else quoted(setting))

    def check_login(self, where: FilePosition, name: str) -> str:
        """Returns a valid user or group name. Unlike a class name, a bad one can't be repaired."""
        if not (name.isprintable() and name.strip()):
            raise self.error(where, f"{quoted(name)} can't be a user or a group; correct it")
        return name

    def warnings(self, *, with_positions: bool = True) -> list[str]:
        warnings = super().warnings(with_positions=with_positions)
        if settings := sorted(self._unsupported, key=lambda each: (each.lower(), each)):
            prefix = f"{self.source}: " if with_positions else ""
            names = listed(settings, UNSUPPORTED_NAMED_MAX)
            warnings.append(f"{prefix}left out, as a policy has nothing like them: {names}")
        return warnings


def parse_number(text: str, setting: str) -> float:
    """Parses a number. `setting` names it in the error."""
    # Java reads 2.0f and 2d as numbers too.
    match = re.fullmatch(rf"({NUMBER})[fFdD]?", text.strip())
    if not match or float(match[1]) > NUMBER_MAX:
        remedy = f"write a number from 0 to {NUMBER_MAX:g}, such as 2 or 2.5"
        raise BadInput(f"{setting} {quoted(text.strip())} won't do; {remedy}")
    return float(match[1])


def set_bounds(
    draft: DraftClass, low: CpuAmount | None, high: CpuAmount | None, builder: DraftBuilder
) -> None:
    """Sets a class's `min` and `max`, leaving out any that could have no effect."""
    if high and high.value >= (1 if high.relative else file.CPUS_MAX):
        high = None
    if low and high and low.relative == high.relative and low.value > high.value:
        message = f"the minimum of {quoted(draft.origin)}, {low}, is lowered to its maximum, {high}"
        builder.warn("minima above their maxima", draft.where, message)
        low = high
    draft.min = replace(low, value=min(low.value, file.CPUS_MAX)) if low and low.value else None
    draft.max = high


def name_classes(top: DraftClass, builder: DraftBuilder, prefix: str = "") -> dict[str, DraftClass]:
    """Names the classes beneath `top`, depth first, replacing each invalid name."""
    # Valid names are reserved first, so that none is lost to a sibling that is renamed.
    children = [each for each in top.children if not each.is_per_user]
    kept = {each.name for each in children if not each.is_synthetic and is_name_part(each.name)}
    taken, classes = set(kept), {}
    for draft in children:
        part = draft.name
        if draft.is_synthetic or part not in kept:
            taken.add(part := _unused_name(_valid_name(part), taken))
        builder.check_length(draft.where, name := prefix + part)
        if part != draft.name and not draft.is_synthetic:
            message = f"{quoted(draft.origin)} is renamed {quoted(name)}, to be a valid class name"
            builder.warn("classes are renamed", draft.where, message)
        classes[name] = draft
        classes |= name_classes(draft, builder, f"{name}/")
    # A user who has a sub-account's name gets an instance with "~" after it.
    per_user = (each for each in top.children if each.is_per_user)
    return {prefix + each.name + "~" * (each.name in taken): each for each in per_user} | classes


def _valid_name(name: str) -> str:
    part = "".join(each if is_name_part(f"_{each}") else "_" for each in name)
    return part if is_name_part(part) else f"_{part}"


def _unused_name(part: str, taken: set[str]) -> str:
    numbered = (f"{part}-{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([part], numbered) if each not in taken)


def matched_users(classes: dict[str, DraftClass], builder: DraftBuilder) -> dict[str, list[str]]:
    """The users for each class's `match`. A user goes in one class at most, to avoid conflicts."""
    leaves_of: dict[str, list[str]] = {}
    for name, draft in classes.items():
        for user in draft.own_users if draft.takes_work else ():
            if user not in _SUPERUSER:
                leaves_of.setdefault(user, []).append(name)
    if not leaves_of:
        message = "no class has users of its own, so none is matched"
        builder.warn("users are not matched", "--match-users", message)
    matched: dict[str, list[str]] = {}
    for user, leaves in leaves_of.items():
        chosen = [name for name in leaves if classes[name].own_users[user]] or leaves
        if {*user} & {*"*?["}:
            cause = "a match would take the name for a glob"
        elif len(chosen) > 1:
            cause = f"they are in {listed(chosen)}; add them to the match of one"
        else:
            matched.setdefault(chosen[0], []).append(user)
            continue
        where = classes[chosen[0]].where
        builder.warn("users are not matched", where, f"{quoted(user)} is not matched, as {cause}")
    return matched


def policy_text(
    title: str,
    top: DraftClass,
    classes: dict[str, DraftClass],
    matched: dict[str, list[str]] | None,
    builder: DraftBuilder,
) -> str:
    """The policy as TOML, laid out for editing, with the warnings in a comment at the top.

    `matched` is None if the policy is to adopt no logins.
    """
    lines = _comment(f"Imported from {builder.source} ({title}).")
    if warnings := builder.warnings(with_positions=False):
        lines += ["#", "# Where this differs from the source:"]
        for warning in warnings:
            lines += _comment(warning, "# - ", "#   ")
    if any(each.is_per_user for each in classes.values()):
        lines += ["#", *_comment(_ABOUT_TEMPLATES)]
    if top.half_life:
        lines += ["", f'half_life = "{top.half_life}"']
    for name, draft in classes.items():
        parent, _, part = name.rpartition("/")
        match = {"users": matched[name]} if matched and name in matched else {}
        if matched is not None and part == USER and (groups := classes[parent].groups):
            match = {"groups": groups}
        lines.append("")
        if draft.is_synthetic:
            lines += _comment(f"The users of {quoted(draft.origin)} itself.")
        elif part != draft.name and not draft.is_per_user:
            lines += _comment(f"Renamed from {quoted(draft.origin)}.")
        lines.append(tomlkit.dumps({"classes": {name: _class_keys(draft, match)}})[:-1])
    return "\n".join(lines) + "\n"


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    """Wraps text as a comment, escaping line breaks so that a file name can't end the comment."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    wrapper = textwrap.TextWrapper(_WIDTH, first, later, break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def _class_keys(draft: DraftClass, match: dict[str, list[str]]) -> dict[str, Item]:
    """`match` has one kind of entry at most."""
    keys = {"share": _number(draft.share)}
    for key, amount in (("min", draft.min), ("max", draft.max)):
        if amount:
            keys[key] = _amount(amount)
    if draft.half_life:
        keys["half_life"] = tomlkit.string(draft.half_life)
    for key, names in (("users", draft.users), ("groups", draft.groups)):
        if names is not None:
            keys[key] = _array(names)
    for kind, entries in match.items():
        table = keys["match"] = tomlkit.inline_table()
        table.add(tomlkit.ws(" ")).add(kind, _array(entries)).add(tomlkit.ws(" "))
    return keys


def _number(value: float) -> Item:
    return tomlkit.value(f"{value:.12g}")


def _amount(amount: CpuAmount) -> Item:
    if not amount.relative:
        return _number(amount.value)
    # A percentage may have no exponent.
    return tomlkit.string(f"{Decimal(f'{amount.value * 100:.12g}'):f}%")


def _array(names: list[str]) -> Item:
    """On one line if it fits, and otherwise with as many names on each line as fit."""
    strings = [tomlkit.string(name) for name in names]
    widths = [len(each.as_string()) + len(", ") for each in strings]
    if sum(widths) - len(", ") <= _WIDTH - len("match = { users = [] }"):
        return tomlkit.item(strings)
    # Built in one go, because `Array.add_line` takes quadratic time.
    items: list[Item] = []
    column = _WIDTH
    for string, width in zip(strings, widths, strict=True):
        gap, column = ("\n    ", 3) if column + width > _WIDTH else (" ", column)
        items += [tomlkit.ws(gap), string, tomlkit.ws(",")]
        column += width
    return Array([*items, tomlkit.ws("\n")], Trivia())
