"""`WorkloadSource`: tells the scanner which pod or job each of another scheduler's cgroups is."""

from typing import Protocol

from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.policy.matching import CgroupMatcher, CgroupTree


class WorkloadSource(Protocol):
    """What is known of one scheduler's work on this node. No method waits for a server."""

    def is_root(self, path: str) -> bool:
        """Whether the scheduler keeps its work beneath this cgroup."""

    def is_workload(self, path: str) -> bool:
        """Whether a cgroup beneath a root is one pod or job, by its name."""

    def describe(self, path: str, cgroup: Cgroup | None) -> CgroupTree:
        """A pod or a job, as far as it is known by now. `cgroup` is None if it may have gone."""

    def version(self) -> int:
        """A number that rises when `describe` is worth calling again."""


def sources_for(matcher: CgroupMatcher) -> list[WorkloadSource]:
    """The sources that a policy needs. Each is imported only then, to spare an agent's memory."""
    sources: list[WorkloadSource] = []
    if matcher.finds_jobs:
        from rackbank.agents.slurm.cgroups import JobCgroups

        sources.append(JobCgroups(matcher.policy))
    return sources
