"""Whose turn it is, what each request is due, and how it gets that back from others."""
