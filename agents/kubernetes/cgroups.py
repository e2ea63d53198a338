"""`PodCgroups`: finds the pods among the kubelet's cgroups, and says whose each is.

The kubelet names a pod's cgroup, so it is the same under every runtime: `pod<UID>` with the
cgroupfs driver, and `<parents>-pod<UID>.slice`, with `_` for `-`, with systemd's. A Guaranteed pod
lies in `kubepods` itself, and any other in the cgroup of its QoS class.
"""

import contextlib
import re
import time
from collections.abc import Callable

from rackbank.agents.cgroups.cgroup import Cgroup, find_folders, subfolders
from rackbank.agents.cgroups.cpus import read_cpu_list
from rackbank.agents.kubernetes.node_pods import PODS_MAX, NodePods
from rackbank.policy.classes import Policy
from rackbank.policy.matching import CgroupTree, cgroup_parent, is_pods_root
from rackbank.policy.workloads import Pod

LABELS_WAIT_S = 10.0
"""How long a pod waits for its labels, if a class depends on them and the API server is up."""
_POD = re.compile(r"[/-]pod([0-9a-f_-]{8,64})(\.slice)?$")


class PodCgroups:
    """The `WorkloadSource` for Kubernetes."""

    def __init__(self, policy: Policy, find_pods: Callable[[], NodePods]) -> None:
        """`find_pods` is called at the first pod, so a machine without any asks no API server."""
        self._find_pods = find_pods
        self._pods: NodePods | None = None
        tables = policy.tables.values()
        self._needs_labels = any(kind == "pod_labels" for e in tables for kind, _ in e.match)
        self._has_max = any(each.max for each in tables)
        self._unlabelled_at: dict[str, float] = {}

    def is_root(self, path: str) -> bool:
        return is_pods_root(path)

    def is_workload(self, path: str) -> bool:
        parent = cgroup_parent(path)
        is_in_place = is_pods_root(parent) or is_pods_root(cgroup_parent(parent))
        return is_in_place and bool(_POD.search(path))

    def version(self) -> int:
        return self._pods.version() if self._pods else 0

    def wait(self) -> None:
        """Nothing to wait for: for a single scan, `find_pods` has already listed the pods."""

    @property
    def problem(self) -> str | None:
        """Why pods' labels aren't known, if that matters or the API server has failed."""
        if self._pods and self._needs_labels and not self._pods.has_api:
            return "pod_labels needs Kubernetes' API server; give the agent --kubeconfig"
        return self._pods.problem if self._pods else None

    def describe(self, path: str, cgroup: Cgroup | None) -> CgroupTree:
        found = _POD.search(path)
        assert found
        pods = self._pods = self._pods or self._find_pods()
        if not (record := pods.get(uid := found[1].replace("_", "-"))):
            reason = "neither the API server nor /var/log/pods has named it yet"
            return CgroupTree(path, skip_reason=reason, workload=Pod("?", uid), is_pending=True)
        labels = tuple(sorted((record.labels or {}).items())) if self._needs_labels else ()
        pod = Pod(record.namespace, record.name, labels, record.cpu_request)
        if record.labels is None and self._awaits_labels(pods, uid):
            reason = "the API server hasn't given its labels yet"
            return CgroupTree(path, skip_reason=reason, workload=pod, is_pending=True)
        if cgroup and is_pods_root(cgroup_parent(path)) and _has_exclusive_cpus(path, cgroup):
            return CgroupTree(path, skip_reason="it has CPUs to itself", workload=pod)
        # On v1, a quota on the pod would keep a container with a greater limit from starting.
        by_container = bool(cgroup and cgroup.version == 1 and self._has_max)
        return CgroupTree(path, workload=pod, quota_on_children=by_container)

    def _awaits_labels(self, pods: NodePods, uid: str) -> bool:
        if not (self._needs_labels and pods.has_api) or pods.problem:
            return False
        since = self._unlabelled_at.setdefault(uid, time.monotonic())
        if len(self._unlabelled_at) > PODS_MAX:
            del self._unlabelled_at[next(iter(self._unlabelled_at))]
        return time.monotonic() - since < LABELS_WAIT_S


def _has_exclusive_cpus(path: str, pod: Cgroup) -> bool:
    """Whether the kubelet's static CPU manager has given a Guaranteed pod's container its own CPUs.

    Such a container has fewer CPUs than the pod's cgroup, and no more than the pod requests.
    """
    folder, name = pod.cpu, "cpuset.cpus.effective"
    with contextlib.suppress(OSError, KeyError):
        # The kubelet's weight for one CPU. On v2 it rounds down.
        request = (pod.weight() + 1) / (39 if pod.version == 2 else 1024)
        if pod.version == 1:
            folder, name = find_folders(path=path)["cpuset"], "cpuset.cpus"
        whole = len(read_cpu_list(f"{folder}/{name}"))
        counts = (len(read_cpu_list(f"{each.path}/{name}")) for each in subfolders(folder))
        return any(0 < count < whole and count <= request for count in counts)
    return False
