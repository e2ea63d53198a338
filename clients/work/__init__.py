"""Starting work: jobs, and leases for masters and frameworks of one's own."""
