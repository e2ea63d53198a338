"""Divides the CPU time between two readings of a tree of cgroups among classes. It does no I/O.

A cgroup's counter includes all that ever ran beneath it. So what a parent has gained beyond its
remaining children, its *residual*, was used by its own processes or by children that have gone.
Time goes to the class that its cgroup had at the earlier reading, and is never guessed: a residual
that several classes may have used goes to their common parent class, or else to `UNKNOWN`.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rackbank.policy.classes import ancestry

UNKNOWN = "(unknown)"
"""The name for time whose class can't be told. No real class can have it."""
NONE_IS_NEW = 2**63
"""As `CpuCounters.newest`, when nothing is known of the cgroups that existed."""
NOISE_S = 0.1
"""Counters are read one after another, so a residual below this may be only noise."""
UNWATCHED_S_MAX = 600.0
"""In a longer time without an agent, cgroups are likely to have come and gone unseen."""


class CgroupCounter(NamedTuple):
    """One cgroup's cumulative CPU time. The order of the fields is stored."""

    service_class: str | None
    """The class of the residual, when nothing more is known. None is for unmanaged work."""
    total_s: float
    parent: int = 0
    """The parent's inode, if its counter was read too."""
    has_processes: bool = False
    """Whether the cgroup has processes of its own, beside any children."""
    carried_s: float = 0.0
    """The residual that is still to be billed. It is negative if children were read later."""


class CpuCounters(NamedTuple):
    """One reading of the counters for a kind of work, such as adopted work."""

    totals: dict[int, CgroupCounter]
    """By inode. A parent comes before its children."""
    newest: int
    """The kernel numbers cgroups in turn, so one with a higher inode is newer than this reading."""
    billed_s: Mapping[str, float] | None = None
    """By class, all time since the agent started, if the enforcer divides the time itself."""


class Charge(NamedTuple):
    """CPU time that one cgroup's counter shows a class to have used."""

    inode: int
    service_class: str | None
    seconds: float
    has_ended: bool
    """Whether children that have gone used it."""


def common_class(classes: Collection[str | None]) -> str | None:
    """The narrowest class that includes all of these."""
    if None in classes:
        return UNKNOWN if any(classes) else None
    first, *others = ([*ancestry(name)] for name in classes if name)
    return next((name for name in first if all(name in each for each in others)), UNKNOWN)


def charges(
    before: CpuCounters, after: CpuCounters, seen: Mapping[int, Collection[str | None]]
) -> Iterator[Charge]:
    """Yields the time used between two readings, and sets each `carried_s` in `after`.

    `seen` has an entry for each parent that was watched all the while: the classes of the children
    that came and went between the readings.
    """
    gained, left_out = _gains(before, after)
    residuals, ended_classes = dict(gained), dict[int, set[str | None]]()
    for inode, gained_s in gained.items():
        if (parent := after.totals[inode].parent) in residuals:
            residuals[parent] -= gained_s
    parents = {each.parent for each in before.totals.values()}
    for inode, ancestor in _ended(before, after).items():
        gone = before.totals[inode]
        if ancestor in residuals:
            residuals[ancestor] += gone.carried_s
            if inode not in parents or gone.has_processes:
                ended_classes.setdefault(ancestor, set()).add(gone.service_class)
    parents |= {each.parent for each in after.totals.values()}
    for inode, residual_s in residuals.items():
        now = after.totals[inode]
        earlier = before.totals.get(inode, now)
        residual_s += earlier.carried_s
        classes = {*ended_classes.get(inode, ()), *seen.get(inode, ())}
        has_ended, holds_work = bool(classes), earlier.has_processes or now.has_processes
        is_explained = inode in seen and inode not in left_out
        is_noise = inode in parents and (
            is_explained or (earlier.service_class == UNKNOWN and residual_s < NOISE_S)
        )
        if holds_work or inode in left_out or not (classes or is_noise):
            classes.add(earlier.service_class)
        if classes and residual_s > 0:
            yield Charge(inode, common_class(classes), residual_s, has_ended)
        elif residual_s:
            after.totals[inode] = now._replace(carried_s=residual_s)


def used_between(
    before: dict[str, CpuCounters], after: dict[str, CpuCounters], unwatched_s: float = 0.0
) -> dict[str, float]:
    """CPU-seconds by class between two readings, which no agent watched for `unwatched_s`."""
    used_s: dict[str, float] = {}
    for source in after.keys() & before.keys():
        earlier, now = before[source], after[source]
        if earlier.billed_s is not None and now.billed_s is not None:
            billed = () if now.billed_s is earlier.billed_s else now.billed_s.items()
            found = [(name, s - earlier.billed_s.get(name, 0.0)) for name, s in billed]
        else:
            uncertain = earlier.totals.items() if unwatched_s > UNWATCHED_S_MAX else ()
            seen = {inode: [each.service_class] for inode, each in uncertain if each.service_class}
            each = charges(earlier, now._replace(totals=dict(now.totals)), seen)
            found = [(c.service_class, c.seconds) for c in each if c.service_class]
        for name, seconds in found:
            if seconds > 0:
                used_s[name] = used_s.get(name, 0.0) + seconds
    return used_s


def is_complete(before: dict[str, CpuCounters], after: dict[str, CpuCounters]) -> bool:
    """Whether each class's cgroups, or cgroups above them, still exist, so no time is missed."""
    return all(
        ancestor or not earlier.totals[inode].service_class
        for source, earlier in before.items()
        for inode, ancestor in _ended(earlier, after.get(source, CpuCounters({}, 0))).items()
    )


def _gains(before: CpuCounters, after: CpuCounters) -> tuple[dict[int, float], set[int]]:
    """What each counter has gained, and the parents that have a child whose gain isn't known.

    A cgroup that `before` lacks counts in full only if it was created since then. An older one is
    being read for the first time, so its time, and all beneath it, stays in its parent's residual.
    """
    gained: dict[int, float] = {}
    in_residual, left_out = set[int](), set[int]()
    for inode, now in after.totals.items():
        if now.parent in in_residual:
            in_residual.add(inode)
        elif earlier := before.totals.get(inode):
            gained[inode] = now.total_s - earlier.total_s
        elif inode > before.newest:
            gained[inode] = now.total_s
        elif now.parent in gained:
            in_residual.add(inode)
            left_out.add(now.parent)
    return gained, left_out


def _ended(before: CpuCounters, after: CpuCounters) -> dict[int, int]:
    """For each cgroup that has gone, the nearest one above it that remains, or 0."""
    ancestors: dict[int, int] = {}
    for inode, each in before.totals.items():
        if inode not in after.totals:
            ancestors[inode] = ancestors.get(each.parent, each.parent)
    return ancestors
