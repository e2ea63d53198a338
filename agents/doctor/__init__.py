"""Checks a machine, before its agent first runs or while it does. It changes nothing."""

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
"""In the order that they run. They are named here so that `--help` need not load them."""
