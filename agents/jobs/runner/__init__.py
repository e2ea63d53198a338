"""The spawner, and the runner that it forks for each lease. Runners outlive the agent.

A runner is its lease's user, inside its cgroups, and is the parent of its tasks. So a task costs
one `posix_spawn`, and its exit status waits for an agent that is restarting. They import little,
and all of it before the fork, since the user may not be able to read this code.

An agent and a runner exchange msgpack: ("instruct", Instruction), ("evict", seconds),
("supply", attempt, Supplies), ("resize", bytes), ("overrun",) and ("stop",) one way, and Tidings
the other. A runner may be of an earlier release, so it passes over words and trailing fields that
it doesn't know.
"""
