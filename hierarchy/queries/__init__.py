"""Queries about the whole cluster, which any member answers by asking the managers."""
