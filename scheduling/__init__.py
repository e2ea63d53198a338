"""Leases, offers and jobs: who may start what, and where. None of it does any I/O."""

JOBS_ARE_OFF = (
    "jobs are off; the operator can turn them on with enabled = true under [jobs] in the policy"
)
DRAIN_FAILED_PREFIX = "its node is drained, but "
"""Starts the reason of a VM whose migration away has failed."""
