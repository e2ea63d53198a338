from collections import Counter
from dataclasses import dataclass

from rackbank.topology.layout import is_ip_address, short_name
from rackbank.topology.readers.builder import ALIASES_MAX, TopologyBuilder


@dataclass(slots=True)
class HostEntry:
    """One line of a rack table: a host name or address, and its location."""

    line: int
    host: str
    location: str
    aliases: tuple[str, ...] = ()


def add_entries(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    """Adds a rack table's entries to the topology, merging those that name the same host.

    Hadoop's tables list one host under several names, and only their order shows which belong
    together. A short name becomes an alias of the full name that starts with it. An address becomes
    an alias of the name next to it, if most of the file follows that pattern. A file that lists all
    the names and then all the addresses doesn't show whose each is, so each address counts as a
    host.
    """
    _unify_case(entries, builder)
    entries = _with_addresses_linked(_with_short_names_linked(entries), builder)
    for each in entries:
        builder.add_host(each.line, each.host, each.location, each.aliases)
    for each in entries:
        for alias in each.aliases:
            if alias.lower() in builder.hosts:
                _remove_duplicate(alias, each, builder)


def _unify_case(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    """Makes domains that differ only in letter case one domain, with the first spelling seen."""
    first_spellings: dict[str, str] = {}
    unified: dict[str, str] = {}
    for each in entries:
        if each.location not in unified:
            path = ""
            for part in each.location.split("/")[1:]:
                path = first_spellings.setdefault(f"{path}/{part}".lower(), f"{path}/{part}")
            unified[each.location] = path
            if path != each.location:
                builder.warn("respelt racks", each.line, f"{each.location} is taken to be {path}")
        each.location = unified[each.location]


def _remove_duplicate(alias: str, owner: HostEntry, builder: TopologyBuilder) -> None:
    """Removes a host that has its own line but is really an alias of `owner`."""
    duplicate, host = builder.hosts[alias.lower()], builder.hosts.get(owner.host.lower())
    if host and duplicate is not host:
        del builder.hosts[alias.lower()]
        if duplicate[0].location != host[0].location:
            text = f"{alias} is in {duplicate[0].location}, but stands for {owner.host}; left out"
            builder.warn("hosts in two places", duplicate[1], text)


def _with_short_names_linked(entries: list[HostEntry]) -> list[HostEntry]:
    # No top-level domain ends in a digit, and every IPv4 address does.
    full = {m.host.lower(): m for m in entries if "." in m.host and not m.host[-1].isdigit()}
    if len(full) in (0, len(entries)):
        return entries
    uses = Counter(map(short_name, full))
    owners = {short_name(name): each for name, each in full.items() if uses[short_name(name)] == 1}
    kept = []
    for each in entries:
        owner = owners.get(each.host.lower()) if "." not in each.host else None
        if owner and owner.location == each.location:
            owner.aliases = (*owner.aliases, each.host, *each.aliases)[: ALIASES_MAX + 1]
        else:
            kept.append(each)
    return kept


def _with_addresses_linked(entries: list[HostEntry], builder: TopologyBuilder) -> list[HostEntry]:
    is_address = [is_ip_address(each.host) for each in entries]
    addresses = sum(is_address)
    if addresses in (0, len(entries)):
        return entries

    def linkable(step: int) -> list[int]:
        """Addresses whose neighbour on that side is a name in the same rack."""
        return [
            index
            for index in range(max(0, -step), len(entries) - max(0, step))
            if is_address[index]
            and not is_address[index + step]
            and entries[index].location == entries[index + step].location
        ]

    step = 1 if is_address[0] else -1
    linked = linkable(step)
    if len(linked) < addresses and len(other_way := linkable(-step)) > len(linked):
        step, linked = -step, other_way
    if 4 * len(linked) <= len(entries) or 2 * len(linked) <= addresses:
        linked = []
    for index in linked:
        entries[index + step].aliases += (entries[index].host,)
    gone = set(linked)
    kept = [each for index, each in enumerate(entries) if index not in gone]
    if len(linked) < addresses:
        _warn_of_unlinked_addresses(kept, builder)
    return kept


def _warn_of_unlinked_addresses(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    known = {alias for each in entries for alias in each.aliases}
    if unlinked := [m for m in entries if m.host not in known and is_ip_address(m.host)]:
        builder.warn(
            "",
            unlinked[0].line,
            f"nothing says whose address {unlinked[0].host} is, so it counts as a host of its own"
            + (f", as do {len(unlinked) - 1:,} more" if len(unlinked) > 1 else ""),
        )
