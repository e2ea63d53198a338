"""`rackbank doctor`: checks a machine, before its agent runs or while it does."""

_FILES = "cluster_folder", "cluster_key", "operator_key", "state"
_MACHINE = "cgroups", "delegation", "scheduler", "pressure", "systemd", "memory", "slurm"
_NETWORK = "ports", "seeds", "location", "kubernetes"
_RUNNING_AGENT = "agent", "mode", "release", "health"
CHECKS = _FILES + _MACHINE + _NETWORK + _RUNNING_AGENT
"""The checks in running order. They are listed here so that `--help` need not load them."""
