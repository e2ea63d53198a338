"""What an agent knows of Kubernetes: a read-only client of its API, and this node's pods.

Import these modules only on a node of Kubernetes. `client.py` loads httpx, which is large.
"""
