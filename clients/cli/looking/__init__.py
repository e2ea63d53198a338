"""Commands that show the members, who gets what, and why."""
