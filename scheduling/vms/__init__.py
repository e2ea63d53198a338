"""Virtual machines: which node may run each VM, and how that right is handed over.

A VM has a *record*, and at most one *instance* that may run: a QEMU process in a lease. A node lets
an instance run only if a record on its own disk names the instance's lease.

While a VM is live, only its *primary*, the node that runs it, writes records. No member takes over
merely because the primary is silent. The primary hands over by naming a *target*, and then keeps
its own instance paused unless it learns that the target will never run. An inactive VM has no such
primary. A member that starts it first wins a new *term* from two of the VM's three *replicas*, and
has two of them accept the target.
"""
