"""Commands that need no real cluster."""
