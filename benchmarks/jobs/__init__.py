"""How fast tasks start and leases are decided, and what a large array costs."""
