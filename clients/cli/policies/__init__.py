"""Commands that write a policy, and try it out."""
