"""The arithmetic that turns measured CPU usage into cgroup weights. It does no I/O, and is private.

In each period a node measures its classes (`measure`) and reports (`node`). Managers sum the
reports (`reports`), the root sets each class's budget (`root`), and managers divide the budgets
down the tree as tickets (`tickets`). Each node then plans its CPUs (`node_plan`), and sets weights
and quotas (`weights`, `quotas`).
"""
