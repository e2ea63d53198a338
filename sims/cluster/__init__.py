"""The simulated cluster: its clock, machines and network, and the real members that run on them."""
