"""Commands that start work, and follow it."""
