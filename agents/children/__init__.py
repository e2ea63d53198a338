"""The agent's child processes: the spawner, the processes that it forks, and the solver.

The agent's side of each is in `agents/jobs/`. A VM's own children are in `agents/vms/inside/`.
Code here imports as little as it can, because every lease pays for it in memory.
See docs/internals/processes.md.
"""
