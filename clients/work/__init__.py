"""The Python API for work that rackbank starts: jobs, VMs, and leases for users' own programs."""
