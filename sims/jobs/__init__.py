"""Real schedulers in the simulated world, beside the members that they wrap."""
