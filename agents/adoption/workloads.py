"""`WorkloadSource`: tells the scanner which pod or job each of another scheduler's cgroups is."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.policy.matching import CgroupMatcher, CgroupTree

if TYPE_CHECKING:
    from rackbank.agents.kubernetes.node_pods import NodePods


class WorkloadSource(Protocol):
    """Identifies the cgroups of Kubernetes' pods or of Slurm's jobs. Only `wait` blocks."""

    def is_root(self, path: str) -> bool:
        """Whether the scheduler keeps its work beneath this cgroup."""

    def is_workload(self, path: str) -> bool:
        """Whether a cgroup beneath a root is one pod or job, by its name."""

    def describe(self, path: str, cgroup: Cgroup | None) -> CgroupTree:
        """A pod or a job, as far as it is known by now. `cgroup` is None if it may have gone."""

    def version(self) -> int:
        """A number that rises when `describe` is worth calling again."""

    def wait(self) -> None:
        """Asks the scheduler about the work that `describe` couldn't identify, and waits."""


@dataclass
class PodWatch:
    """This process's one watch of its node's pods, which outlasts policies and scanners."""

    state: Path | None = None
    """An agent's state folder. Any other process starts no watch."""
    kubeconfig: Path | None = None
    node: str | None = None
    _running: "NodePods | None" = None

    def watched(self) -> "NodePods":
        """Starts the watch if need be. Without an agent, pods are known by their log folders."""
        from rackbank.agents.kubernetes.node_pods import NodePods

        if self.state and not self._running:
            self._running = NodePods.of_this_machine(self.state, self.kubeconfig, self.node)
            self._running.start()
        return self._running or NodePods(None)

    def listed(self) -> "NodePods":
        """The pods as they are now. Unless the watch runs, this waits for the API server."""
        from rackbank.agents.kubernetes.node_pods import NodePods

        if not (pods := self._running):
            pods = NodePods.of_this_machine(None, self.kubeconfig, self.node)
            pods.list_once()
        return pods

    def stop(self) -> None:
        if self._running:
            self._running.close()
        self._running = None


pod_watch = PodWatch()


def sources_for(matcher: CgroupMatcher, *, once: bool = False) -> list[WorkloadSource]:
    """The sources that a policy needs. Each is imported only then, to spare an agent's memory.

    With `once` they are for a single scan, and leave the agent's watch as it is.
    """
    sources: list[WorkloadSource] = []
    if matcher.finds_pods:
        from rackbank.agents.kubernetes.cgroups import PodCgroups

        sources.append(PodCgroups(matcher.policy, pod_watch.listed if once else pod_watch.watched))
    elif not once:
        pod_watch.stop()
    if matcher.finds_jobs:
        from rackbank.agents.slurm.cgroups import JobCgroups

        sources.append(JobCgroups(matcher.policy))
    return sources
