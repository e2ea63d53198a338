"""The check `slurm` of `rackbank doctor`: can this node's jobs be identified and weighted?"""

from pathlib import Path

from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.cgroups.cgroup import find_folders
from rackbank.agents.slurm.cgroups import JobCgroups
from rackbank.agents.slurm.cores import cores_by_job, exclusive_cores_warning, exclusive_jobs
from rackbank.policy.matching import CgroupMatcher


def check_jobs(matcher: CgroupMatcher, scanner: CgroupScanner) -> tuple[str, str | None]:
    """A finding, and its remedy if anything is wrong."""
    scanner.use_sources([source := JobCgroups(matcher.policy)])
    tree, handles = scanner.scan(with_owners=True, wait_for_sources=True)
    jobs = [each for each in tree if scanner.source_of(each.path) and source.is_workload(each.path)]
    if not jobs and scanner.root.version == 1 and _has_tracked_jobs():
        remedy = "set JobAcctGatherType=jobacct_gather/cgroup, and mount cpu with cpuacct"
        return "Slurm's jobs have no cpu cgroups, so they can have no weights", remedy
    if not jobs:
        return "no Slurm job has a cgroup here just now", None
    if stuck := next((each for each in jobs if each.skip_reason), None):
        remedy = "see that squeue works here" if stuck.is_pending else "set TaskPlugin=task/cgroup"
        return f"{stuck.path} is left alone, as {stuck.skip_reason}", remedy
    cores = cores_by_job(matcher.assign(tree).units, handles)
    count = len(cores) - len(exclusive_jobs(cores))
    sharing = f"{count:,} of {len(jobs):,} jobs share cores with others"
    return exclusive_cores_warning(cores) or sharing, None


def _has_tracked_jobs() -> bool:
    """On v1, proctrack/cgroup puts jobs in the freezer's hierarchy alone."""
    freezer = find_folders(path="/").get("freezer")
    return bool(freezer and any(Path(freezer).glob("slurm*/uid_*/job_*")))
