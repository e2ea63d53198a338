"""The solver process, which answers each placement problem that the root's agent sends."""

import socket

from pydantic import validate_call

from rackbank.agents.children.protocol import AgentConnection
from rackbank.scheduling.placement.solvers import solve

if __name__ == "__main__":
    agent = AgentConnection(socket.socket(fileno=0))
    solve_tuples = validate_call(solve)  # Validation turns plain tuples back into named ones.
    while request := agent.receive():
        solution = solve_tuples(request[1])
        if isinstance(solution, str):
            agent.reply("error", solution, False)
        else:
            agent.reply("result", solution)
