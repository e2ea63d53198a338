"""Slurm's jobs on this node: which cgroups they are, and whose. docs/slurm.md is the guide."""
