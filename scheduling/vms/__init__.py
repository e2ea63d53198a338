"""Virtual machines: who may run each, and how that right moves.

A VM has a *record*, and at most one *instance* that may run: a monitor's process in a lease. An
instance is let run only by a node whose own disk has a record that names its lease.

While a VM is live, only its *keeper*, the node that runs it, writes records. Nobody takes its place
because it is silent. It passes the right on by naming an *heir*, and doesn't run from then on,
unless it learns that the heir never will. A VM at rest has no such member. Whoever starts it first
wins a new *term* from two of its three holders, and has two of them accept the heir.
"""
