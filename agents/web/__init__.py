"""The agent's read-only HTTP side: metrics, health checks, a JSON API and one page.

It is imported only by an agent that was started with `--http`, and in part by a VM's window.
"""
