"""Finds the Slurm jobs that have cores to themselves, among which weights decide nothing."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping

from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.cpus import read_cpu_list
from rackbank.policy.matching import CgroupUnit
from rackbank.policy.workloads import SlurmJob

THREADS_MAX = 2048
"""Of each job. This many are enough for one on each CPU of any machine."""


def cores_by_job(
    units: Iterable[CgroupUnit], handles: Mapping[str, CgroupHandle]
) -> dict[str, frozenset[int]]:
    """The CPUs that each job may run on, by its cgroup's path, where those can be told."""
    jobs = (each.path for each in units if isinstance(each.workload, SlurmJob))
    return {p: cores for p in jobs if p in handles and (cores := _cores(handles[p].cgroup))}


def exclusive_jobs(cores: Mapping[str, frozenset[int]]) -> set[str]:
    """The jobs that share no CPU with another."""
    jobs_on = Counter(cpu for cpus in cores.values() for cpu in cpus)
    return {path for path, cpus in cores.items() if all(jobs_on[cpu] == 1 for cpu in cpus)}


def exclusive_cores_warning(cores: Mapping[str, frozenset[int]]) -> str | None:
    """A warning that shares do nothing, if there are jobs and each has cores to itself."""
    if not cores or len(exclusive_jobs(cores)) < len(cores):
        return None
    return (
        "each Slurm job here has cores to itself, so shares have nothing to decide among them; "
        "history, bills and any max still work"
    )


def _cores(job: Cgroup) -> frozenset[int]:
    """By the job's cpuset. On v1, or where Slurm binds only by affinity, by its tasks'."""
    if read_cpu_list(f"{job.cpu}/cpuset.cpus"):
        return read_cpu_list(f"{job.cpu}/cpuset.cpus.effective")
    cores: set[int] = set()
    with contextlib.suppress(OSError):
        in_tasks = (tids for path, tids in job.threads_by_cgroup() if not path.endswith("/slurm"))
        for tid in [tid for tids in in_tasks for tid in tids][:THREADS_MAX]:
            with contextlib.suppress(OSError):
                cores |= os.sched_getaffinity(tid)
    return frozenset(cores)
