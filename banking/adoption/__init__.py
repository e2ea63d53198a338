"""The arithmetic for adopted work: cgroups that systemd, a container runtime or a user created.

A *unit* is one adopted cgroup that is matched to a class as a whole; it need not be a systemd unit.
`measure` reads a class's load from its units. `planner` turns class weights into writes, using
`dead_band` to skip the writes that don't matter.
"""
