"""`JobCgroups`: finds Slurm's jobs among its cgroups, and says whose each is.

On cgroup v1 a job is `slurm/uid_N/job_N`, or lies under `slurm_<node>`. On v2 it is
`[<node>_]slurmstepd.scope/job_N`, and from Slurm 26.05 its SLUID takes the place of `job_N`. Each
task of an array, and each component of a heterogeneous job, has a number of its own.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents.adoption.owners import sole_user, uids_in
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.directory import directory
from rackbank.agents.slurm.controller import JOBS_MAX, ListedJob, SlurmJobCache, controller
from rackbank.policy.classes import Policy
from rackbank.policy.matching import CgroupTree, is_slurm_root
from rackbank.policy.owners import ACCOUNT
from rackbank.policy.workloads import SlurmJob

_JOB = re.compile(r"(?:/uid_(?P<uid>[0-9]{1,10}))?/(?:job_)?(?P<key>[0-9]{1,10}|s[0-9A-Z]{13})$")
_STEP_DAEMON = re.compile(rb"slurmstepd: \[([0-9]{1,10})\.")
_PROC = Path("/proc")


@dataclass(slots=True)
class _JobCgroup:
    """What has been read from one job's cgroup, and in how many scans."""

    inode: int
    key: str
    """The job's number, or its SLUID for as long as the number isn't known."""
    uid: int | None
    scans: int = 0


def _inode_of(cgroup: Cgroup) -> int:
    return Path(cgroup.cpu).stat().st_ino


class JobCgroups:
    """The `WorkloadSource` for Slurm.

    If a policy tells jobs apart only by their users, a job needn't wait for the controller: on v1
    its path names the user, and on v2 its processes stand in until the controller has answered.
    """

    def __init__(
        self, policy: Policy, slurm: SlurmJobCache = controller, proc: Path = _PROC
    ) -> None:
        self._controller, self._proc = slurm, proc
        self._seen: dict[str, _JobCgroup] = {}
        self._needs_controller = any(ACCOUNT in name for name in policy.tables) or any(
            kind in ("slurm_accounts", "slurm_partitions") and set(globs) != {"*"}
            for each in policy.tables.values()
            for kind, globs in each.match
        )

    def is_root(self, path: str) -> bool:
        return is_slurm_root(path)

    def is_workload(self, path: str) -> bool:
        return bool(_JOB.search(path))

    def version(self) -> int:
        return self._controller.version

    def wait(self) -> None:
        self._controller.ask_now()

    def describe(self, path: str, cgroup: Cgroup | None) -> CgroupTree:
        seen = self._read_job(path, cgroup)
        is_settled = "/uid_" in path and seen.uid is not None and not self._needs_controller
        is_early = cgroup and not seen.key.isdigit() and seen.scans < 3  # Its step is starting.
        record = None if is_settled or is_early else self._controller.job(seen.key)
        if not (record or self._needs_controller):
            if seen.uid is None and cgroup:
                seen.uid = sole_user((uids_in(cgroup, self._proc) or set()) - {0})
            record = None if seen.uid is None else ListedJob(seen.key, seen.uid, "", "")
        if not record:
            reason = self._controller.problem or "Slurm hasn't said yet whose job it is"
            return CgroupTree(
                path, skip_reason=reason, workload=SlurmJob(seen.key), is_pending=True
            )
        owner, job = directory.owner(record.uid), SlurmJob(record.id, *record[2:])
        pending_uid = None if owner else record.uid
        return CgroupTree(
            path, (), owner, pending_uid=pending_uid, workload=job, is_pending=not owner
        )

    def _read_job(self, path: str, cgroup: Cgroup | None) -> _JobCgroup:
        seen, inode = self._seen.pop(path, None), _inode_of(cgroup) if cgroup else 0
        if seen and inode and seen.inode not in (0, inode):
            self._controller.forget(seen.key)
            seen = None
        if not seen:
            found = _JOB.search(path)
            assert found
            seen = _JobCgroup(inode, found["key"], int(found["uid"]) if found["uid"] else None)
        self._seen[path], seen.inode, seen.scans = seen, inode or seen.inode, seen.scans + 1
        if len(self._seen) > JOBS_MAX:
            del self._seen[next(iter(self._seen))]
        if cgroup and not seen.key.isdigit():
            seen.key = self._number_of(cgroup) or seen.key
        return seen

    def _number_of(self, job: Cgroup) -> str | None:
        """A job's number, from its slurmstepd's title. No task runs in a step's `slurm` cgroup."""
        for file in Path(job.cpu).glob("step_*/slurm/cgroup.procs"):
            with contextlib.suppress(OSError):
                for pid in file.read_text().split():
                    if title := _STEP_DAEMON.match((self._proc / pid / "cmdline").read_bytes()):
                        return title[1].decode()
        return None
