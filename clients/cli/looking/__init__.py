"""Commands that show who gets what, and why."""
