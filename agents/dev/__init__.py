"""Dev clusters: real agents on one machine, for `rackbank dev`, `rackbank demo` and tests."""
