"""At the root: turns requests into leases, and makes offers. All its state is soft."""
