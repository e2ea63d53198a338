"""The memory guard, which keeps each class on a node within its `node_memory_max`.

`banking/memory.py` decides the limits. An agent loads this package only if the policy has that
key, or if limits that it set earlier remain to be put back.
"""
