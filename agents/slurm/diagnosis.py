"""What `rackbank doctor` says of Slurm's jobs on this machine."""

from pathlib import Path

from rackbank.agents.adoption.scanner import CgroupScanner
from rackbank.agents.cgroups.cgroup import find_folders
from rackbank.agents.slurm.cgroups import JobCgroups
from rackbank.agents.slurm.cores import alone, cores_by_job, nothing_to_decide
from rackbank.policy.matching import CgroupMatcher


def diagnose(matcher: CgroupMatcher, scanner: CgroupScanner) -> tuple[str, str | None]:
    """A finding, and its remedy if anything is wrong."""
    scanner.use_sources([source := JobCgroups(matcher.policy)])
    tree, handles = scanner.scan(with_owners=True, is_only=True)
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
    sharing = f"{len(cores) - len(alone(cores)):,} of {len(jobs):,} jobs share cores with others"
    return nothing_to_decide(cores) or sharing, None


def _has_tracked_jobs() -> bool:
    """On v1, proctrack/cgroup puts jobs in the freezer's hierarchy alone."""
    freezer = find_folders(path="/").get("freezer")
    return bool(freezer and any(Path(freezer).glob("slurm*/uid_*/job_*")))
