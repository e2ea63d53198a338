"""The policy: how the operator wants the cluster shared, and how that is read and imported."""
