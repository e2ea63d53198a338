"""Gets each task's input onto its node, as Condor and SRM did together (Wright et al., 2005)."""
