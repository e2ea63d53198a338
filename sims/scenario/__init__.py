"""Scenario files: their schema, their reader, and the load and faults that they describe."""
