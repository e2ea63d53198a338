"""The policy: how the operator wants the cluster shared. Start reading at `classes.py`."""
