"""Runs tasks, and stores jobs. Only the switch is loaded until jobs are on."""
