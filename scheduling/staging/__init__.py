"""Staging gets each task's input onto its node, as Condor and SRM did (Wright et al., 2005)."""
