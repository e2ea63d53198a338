"""Samples this machine's processes, for `top --by user` and for notices.

Nothing here is imported, and nothing is read, until somebody asks.
"""
