"""Ways to name several hosts: Slurm's hostlists, and the targets of injected faults.

The hostlist `r[1-2]n[01-03],login` stands for seven names. A fault's target, in a scenario or a dev
cluster, is a hostlist, a domain such as `/r1` for all its members, or `manager:/r1` for that
domain's manager.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from rackbank.common.errors import BadInput, quoted
from rackbank.topology.location import domains, natural_sort_key, parse_location

HOSTS_MAX = 1_000_000
_LITERAL_CHARS_MAX = 255

_PATTERN = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_SEPARATORS = re.compile(r"[\s,]*")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_Bracket = list[tuple[range, int]]
"""Each range in a bracket, with the width that its lower bound sets."""

MANAGER_PREFIX = "manager:"


def count_hostlist(hostlist: str) -> int:
    """Counts the names without expanding the hostlist."""
    return sum(
        math.prod(sum(len(numbers) for numbers, _ in bracket) for bracket in brackets)
        for _, brackets in _patterns(hostlist)
    )


def expand_hostlist(hostlist: str) -> list[str]:
    """The names in the order written, repeats included."""
    if count_hostlist(hostlist) > HOSTS_MAX:
        problem = f"names more than {HOSTS_MAX:,} hosts; narrow its ranges"
        raise BadInput(f"hostlist {quoted(hostlist)} {problem}")
    names: list[str] = []
    for pieces, brackets in _patterns(hostlist):
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [str(number).zfill(width) for numbers, width in bracket for number in numbers]
            for bracket in brackets
        ]
        names.extend(map("".join, itertools.product(*choices)))
    return names


def _patterns(hostlist: str) -> Iterator[tuple[list[str], list[_Bracket]]]:
    if not _SEPARATORS.fullmatch(_PATTERN.sub("", hostlist)):
        raise BadInput(f"hostlist {quoted(hostlist)} has an unmatched bracket; write it as n[1-4]")
    for pattern in _PATTERN.findall(hostlist):
        if len(pattern) - sum(map(len, re.findall(r"(?<=\[)[^\]]*", pattern))) > _LITERAL_CHARS_MAX:
            raise BadInput(f"hostlist {quoted(hostlist)} has a name that is too long; shorten it")
        # Splitting on brackets leaves literal text at even indexes and ranges at odd ones.
        pieces = re.split(r"[\[\]]", pattern)
        yield pieces, [_ranges(text, hostlist) for text in pieces[1::2]]


def _ranges(bracket: str, hostlist: str) -> _Bracket:
    ranges = []
    for item in bracket.split(","):
        match = _RANGE.fullmatch(item.strip())
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise BadInput(
                f"hostlist {quoted(hostlist)} has the bad range {quoted(item)}; "
                "write a number, or the lower one first as in 1-4"
            )
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def compress_hostlist(names: Iterable[str], *, before_domains: bool = False) -> str:
    """A hostlist for exactly these names.

    Only a number at the end of a name is bracketed, which every Slurm release can read. With
    `before_domains`, a number before the first dot is bracketed instead: n[1-4].example.org.
    """
    by_prefix: dict[tuple[str, str], list[str]] = {}
    plain = []
    for name in dict.fromkeys(names):
        head, dot, domain = name.partition(".") if before_domains else (name, "", "")
        prefix = head.rstrip("0123456789")
        if prefix and 0 < len(head) - len(prefix) <= 9 and ":" not in name:
            by_prefix.setdefault((prefix, dot + domain), []).append(head[len(prefix) :])
        else:
            plain.append(name)
    for (prefix, suffix), numbers in by_prefix.items():
        runs: list[list[str]] = []
        for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
            if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1] = number
            else:
                runs.append([number, number])
        ranges = ",".join(low if low == high else f"{low}-{high}" for low, high in runs)
        plain.append(prefix + (f"[{ranges}]" if len(numbers) > 1 else ranges) + suffix)
    return ",".join(sorted(plain, key=natural_sort_key))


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
