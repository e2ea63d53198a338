"""A job's record at its three holders, and the master that runs it."""
