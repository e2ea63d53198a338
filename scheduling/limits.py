"""Limits on what users may ask for. Clients check them too, to give better error messages."""

import re

from rackbank.common.errors import BadInput, quoted

REPLICAS = 3
"""The number of members that store each job and each VM's record, if the cluster has that many."""
TASKS_MAX = 1_000_000
RETRIES_MAX = 100
LEASES_MAX = 100_000
"""For one request."""
LEASES_PER_NODE_MAX = 1024
PLACES_MAX = 10_000
LABELS_MAX = 32
LABEL_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.=:/+-]{0,127}$"
NAME_CHARS_MAX = 100
COMMAND_BYTES_MAX = 2 << 20
"""The arguments and the environment together. Linux usually allows no more."""
LINE_BYTES_MAX = 16 << 10
LINES_BYTES_MAX = 64 << 20
"""A line of `--each`, and all of them."""
SPEC_BYTES_MAX = 5 << 20
"""A job's command, environment and compressed lines, which must fit in one request."""
DEPENDENCIES_MAX = 1000
SECONDS_MAX = 366 * 86400
TASK_OUTPUT_BYTES_MAX = 64 << 20
JOB_OUTPUT_BYTES_MAX = 256 << 20
UNFINISHED_JOBS_MAX = 20_000
UNFINISHED_JOBS_PER_USER_MAX = 5000
SESSIONS_PER_USER_MAX = 32
"""The sessions (own masters and frameworks) that a user may have open at one member."""
INPUTS_MAX = 50_000
INPUTS_BYTES_MAX = 3 << 20
"""The total size of one job's input names, with the names of the nodes that have the inputs."""
CACHED_FILES_MAX = 20_000
"""On one node."""
FINISHED_JOBS_MAX = 1000
FINISHED_BYTES_MAX = 2 << 30
"""A member keeps finished jobs up to both of these limits. `jobs/finished.py` says which."""
VMS_MAX = 20_000
VMS_PER_USER_MAX = 5000
VM_NAME_PATTERN = r"^[A-Za-z][A-Za-z0-9_.-]{0,62}$"
VM_CORES_MAX = 255
VM_MEMORY_MIN, VM_MEMORY_MAX = 16 << 20, 1 << 44
VM_PORTS_MAX = 32
VM_TEXT_BYTES_MAX = 2048
"""For a path, or a kernel's command line."""
VM_CALL_BYTES_MAX = 64 << 10


def parse_label(text: str) -> str:
    if not re.fullmatch(LABEL_PATTERN, text):
        raise BadInput(f"{quoted(text)} is not a label; write a word such as gpu or arch=arm64")
    return text
