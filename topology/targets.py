from collections.abc import Callable, Mapping

from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.location import domains, parse_location

MANAGER_PREFIX = "manager:"


def target_domain(target: str) -> str | None:
    """The domain that a target names, or None if the target is a hostlist."""
    domain = target.removeprefix(MANAGER_PREFIX).strip()
    is_domain = target.startswith(MANAGER_PREFIX) or domain.startswith("/")
    return parse_location(domain) if is_domain else None


def target_members(
    target: str, locations: Mapping[str, str], managers_of: Callable[[str], list[str]]
) -> list[str]:
    """The members that a target names. `locations` is keyed by member name."""
    if (domain := target_domain(target)) is None:
        return list(dict.fromkeys(expand_hostlist(target)))
    if target.startswith(MANAGER_PREFIX):
        return managers_of(domain)
    return [name for name, location in locations.items() if domain in domains(location)]
