"""Commands that set a cluster up, look after it, and take it off again."""
