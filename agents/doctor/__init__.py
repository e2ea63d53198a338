"""`rackbank doctor`: checks a machine, before its agent runs or while it does. It only reads."""

CHECKS = (
    "cluster_folder",
    "cluster_key",
    "operator_key",
    "state",
    "cgroups",
    "delegation",
    "pressure",
    "systemd",
    "ports",
    "seeds",
    "location",
    "agent",
    "mode",
    "release",
    "health",
)
"""The checks in running order. They are listed here so that `--help` need not load them."""
