"""What-if analysis: what a policy would do with a real cluster's present or recorded demand.

`prediction` handles the present demand. `comparison` replays a `recording` under two policies,
using the `vectorized` model. `export` writes a recording as a scenario for the full simulator.
"""
