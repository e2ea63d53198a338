"""Jobs and VMs in the simulator: the real schedulers, with simulated tasks, storage and guests."""
