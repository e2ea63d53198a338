"""A node's side of its leases."""
