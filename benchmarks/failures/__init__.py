"""How soon the tree recovers from a failure, and whether it ever replaces a healthy manager."""
