"""Reads the usage history that nodes record, for `usage`, `explain --at` and replays.

`agents/history/` writes the records. `Cluster` imports these modules on first use.
"""
