"""A deterministic simulator that runs the same members and schedulers as the daemon. Private.

`run` plays a `scenario` on a simulated `cluster`, with `jobs` if it has any, under rackbank or one
of the `baselines`, and sums up the result. `plots` draws it. `replay` answers what-if questions
about a policy from a real cluster's demand.
"""
