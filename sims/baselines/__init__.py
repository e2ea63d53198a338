"""The other ways to share a cluster, which rackbank is compared with in the simulator.

The banking paper only outlines its baselines, so docs/simulator.md says what is assumed. Each
baseline gets everything that helps banking: the same measurements, budgets and `node_min`. Each is
also spared some of banking's costs: its tree is configured instead of elected, and its computing
takes no time.
"""
