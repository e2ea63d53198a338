"""Measures and controls the work that rackbank starts. `enforcer.py` has the interface."""
