"""The scheduler: it hands out leases of CPU and memory, and runs jobs and VMs in them.

Nothing here does I/O. Start with `scheduler.py`, or with docs/internals/scheduler.md.
"""

JOBS_ARE_OFF = (
    "jobs are off; the operator can turn them on with enabled = true under [jobs] in the policy"
)
DRAIN_FAILED_PREFIX = "its node is drained, but "
"""The start of the `reason` of a VM that couldn't be migrated off a drained node."""
LISTING_REQUESTS = frozenset({"ListJobs", "Follow", "ListVms"})
"""The tags of the users' requests that the HTTP server may send, which change nothing."""
STRANGER_ID = 2**32 - 2
"""The uid and gid with which that server sends them. Unlike `nobody`, no account has this one."""
JOB_SORTS = "name", "state", "id", "user", "class", "done", "failed", "running", "age", "reason"
"""What the root can sort jobs by."""
