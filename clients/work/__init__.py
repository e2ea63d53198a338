"""Starting work: jobs, VMs, and leases for masters and frameworks of one's own."""
