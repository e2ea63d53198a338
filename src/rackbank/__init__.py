"""Cluster-wide CPU shares.

The public Python API is `rackbank.clients`. Every other package is private, and may change in
any release.
"""

__version__ = "0.6.0"
