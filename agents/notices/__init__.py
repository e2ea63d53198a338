"""Delivers the notices that the root sends here: to terminals, by mail, and by a command."""
