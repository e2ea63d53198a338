"""Locations such as `/dc1/row2/rack7`, their domains, and members' names.

A domain is a prefix of a location, and stands for one switch. Its depth is the number of its parts,
so the whole cluster, `/`, has depth 0.
"""

import re
from functools import lru_cache

from rackbank.common.errors import BadInput, quoted

ROOT = "/"
DEFAULT_LOCATION = "/default-rack"
DEPTH_MAX = 16
LOCATION_BYTES_MAX = 255
NAME_CHARS_MAX = 128

NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
LOCATION_PATTERN = rf"^(/|(/[^/\x00-\x1f\x7f]+){{1,{DEPTH_MAX}}})$"


def parse_location(text: str) -> str:
    """The normal form of a location: a leading slash, and no doubled or trailing one."""
    parts = [part.strip() for part in text.split("/") if part.strip()]
    location = "/" + "/".join(parts)
    if not text.strip():
        problem = "is empty; write a path such as /dc1/rack7"
    elif len(parts) > DEPTH_MAX:
        problem = f"has more than {DEPTH_MAX} levels; leave some out"
    elif not location.isprintable() or {".", ".."} & set(parts):
        problem = 'holds a control character, "." or ".."; write a path such as /dc1/rack7'
    elif len(location.encode()) > LOCATION_BYTES_MAX:
        problem = f"is longer than {LOCATION_BYTES_MAX} bytes; shorten it"
    else:
        return location
    raise BadInput(f"location {quoted(text)} {problem}")


def parse_member_name(text: str) -> str:
    if not re.fullmatch(NAME_PATTERN, text) or len(text) > NAME_CHARS_MAX:
        raise BadInput(
            f"{quoted(text)} is not a member name; use up to {NAME_CHARS_MAX} letters, digits, "
            "dots, dashes and underscores, as in a host name"
        )
    return text


def parse_domain_or_member(text: str) -> str:
    return parse_location(text) if text.strip().startswith("/") else parse_member_name(text)


@lru_cache(maxsize=16384)
def domains(location: str) -> tuple[str, ...]:
    """Every domain that holds the location, indexed by depth."""
    parts = [part for part in location.split("/") if part]
    return tuple("/" + "/".join(parts[:depth]) for depth in range(len(parts) + 1))


def common_depth(first: str, second: str) -> int:
    """The depth of the smallest domain that holds both locations."""
    return sum(a == b for a, b in zip(domains(first), domains(second), strict=False)) - 1


def natural_sort_key(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `n9` before `n10`."""
    runs = re.findall(r"[0-9]+|[^0-9]+", name)
    return [(len(run) if run.isdigit() else 0, run) for run in runs]
