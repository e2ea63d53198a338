"""Leases, offers and jobs: who may start what, and where. None of it does any I/O."""

JOBS_ARE_OFF = (
    "jobs are off; the operator can turn them on with enabled = true under [jobs] in the policy"
)
