import pytest


def seeds(quick, total):
    """Seeds for a test. `make test` runs the first few, and `make rigs` the rest."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total)]
    return [*range(quick), *slow]
