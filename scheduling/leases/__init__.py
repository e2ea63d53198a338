"""Leases: CPU and memory set aside on one node, as seen by the node, the owner and the runner."""
