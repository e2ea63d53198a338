"""Does the chores of VMs with real monitors. `inside/` has all that runs as a VM's user."""
