"""Adoption: sets the weights of cgroups that systemd, Docker or Slurm created, and restores them.

`scanner.py` finds the cgroups, `policy/matching.py` assigns them to classes, `banking/adoption/`
plans the writes, and `settings.py` makes them. `subtree.py` joins those steps, and `enforcer.py`
runs them each period. `meters.py` measures usage for banking, and `accounting.py` counts it for
bills. A *unit* is a cgroup that gets one weight, such as a service, a login, a pod or a Slurm job.
"""
