"""The scheduler's real I/O: running tasks, staging their files, and storing jobs.

Start at `service.py`. An agent imports only `loader.py` until the policy enables jobs.
"""
