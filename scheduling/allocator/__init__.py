"""The allocator, which runs on the root and decides who gets leases. It stores nothing on disk."""
