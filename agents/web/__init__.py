"""The agent's read-only HTTP server: metrics, health checks, a JSON API and a status page.

Only an agent that was started with `--http` imports it. A VM's metadata server also uses
`queries.py` and `locations.py`. Start reading at `server.py`.
"""
