"""Hadoop's tables list one host under several names, and only their order says which.

A short name joins the full name that it starts. An address joins the name beside it, if that is how
the file goes as a rule. A file of all the names and then all the addresses doesn't say which is
whose, so there each counts as a host.
"""

from collections import Counter
from dataclasses import dataclass

from rackbank.topology.layout import is_ip_address, short_name
from rackbank.topology.readers.findings import ALIASES_MAX, Findings


@dataclass(slots=True)
class Mention:
    line: int
    host: str
    location: str
    aliases: tuple[str, ...] = ()


def add_linked(mentions: list[Mention], found: Findings) -> None:
    _spell_racks_alike(mentions, found)
    mentions = _with_addresses_linked(_with_short_names_linked(mentions), found)
    for each in mentions:
        found.add(each.line, each.host, each.location, each.aliases)
    for each in mentions:
        for alias in each.aliases:
            if alias.lower() in found.hosts:
                _absorb(alias, each, found)


def _spell_racks_alike(mentions: list[Mention], found: Findings) -> None:
    """Domains that differ only in letter case are one, spelt as it first was."""
    first_spelt: dict[str, str] = {}
    respelt: dict[str, str] = {}
    for each in mentions:
        if each.location not in respelt:
            path = ""
            for part in each.location.split("/")[1:]:
                path = first_spelt.setdefault(f"{path}/{part}".lower(), f"{path}/{part}")
            respelt[each.location] = path
            if path != each.location:
                found.warn("respelt racks", each.line, f"{each.location} is taken to be {path}")
        each.location = respelt[each.location]


def _absorb(alias: str, owner: Mention, found: Findings) -> None:
    """An alias that also has a line of its own is no second host."""
    twin, host = found.hosts[alias.lower()], found.hosts.get(owner.host.lower())
    if host and twin is not host:
        del found.hosts[alias.lower()]
        if twin[0].location != host[0].location:
            text = f"{alias} is in {twin[0].location}, but stands for {owner.host}; left out"
            found.warn("hosts in two places", twin[1], text)


def _with_short_names_linked(mentions: list[Mention]) -> list[Mention]:
    # No top-level domain ends in a digit, and every IPv4 address does.
    full = {m.host.lower(): m for m in mentions if "." in m.host and not m.host[-1].isdigit()}
    if len(full) in (0, len(mentions)):
        return mentions
    uses = Counter(map(short_name, full))
    owners = {short_name(name): each for name, each in full.items() if uses[short_name(name)] == 1}
    kept = []
    for each in mentions:
        owner = owners.get(each.host.lower()) if "." not in each.host else None
        if owner and owner.location == each.location:
            owner.aliases = (*owner.aliases, each.host, *each.aliases)[: ALIASES_MAX + 1]
        else:
            kept.append(each)
    return kept


def _with_addresses_linked(mentions: list[Mention], found: Findings) -> list[Mention]:
    is_address = [is_ip_address(each.host) for each in mentions]
    addresses = sum(is_address)
    if addresses in (0, len(mentions)):
        return mentions

    def linkable(step: int) -> list[int]:
        """Addresses whose neighbour on that side is a name in the same rack."""
        return [
            at
            for at in range(max(0, -step), len(mentions) - max(0, step))
            if is_address[at]
            and not is_address[at + step]
            and mentions[at].location == mentions[at + step].location
        ]

    step = 1 if is_address[0] else -1
    linked = linkable(step)
    if len(linked) < addresses and len(other_way := linkable(-step)) > len(linked):
        step, linked = -step, other_way
    if 4 * len(linked) <= len(mentions) or 2 * len(linked) <= addresses:
        linked = []
    for at in linked:
        mentions[at + step].aliases += (mentions[at].host,)
    gone = set(linked)
    kept = [each for at, each in enumerate(mentions) if at not in gone]
    if len(linked) < addresses:
        _warn_of_loose_addresses(kept, found)
    return kept


def _warn_of_loose_addresses(mentions: list[Mention], found: Findings) -> None:
    known = {alias for each in mentions for alias in each.aliases}
    if loose := [m for m in mentions if m.host not in known and is_ip_address(m.host)]:
        found.warn(
            "",
            loose[0].line,
            f"nothing says whose address {loose[0].host} is, so it counts as a host of its own"
            + (f", as do {len(loose) - 1:,} more" if len(loose) > 1 else ""),
        )
