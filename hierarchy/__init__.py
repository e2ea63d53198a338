"""Membership and the tree of managers, as a state machine that does no I/O.

Start with `member.py`, which builds one member from its parts and routes events to them. One period
runs through `node.py`, `tree/uplink.py` and `tree/manager.py`. docs/internals/tree.md explains the
protocol. Nothing here is public API.
"""
