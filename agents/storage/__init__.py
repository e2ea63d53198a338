"""Clients of the storage that holds users' data. All of them block.

They read and write files (`remote.py` has the interface), and say which nodes hold a file's blocks.
"""
