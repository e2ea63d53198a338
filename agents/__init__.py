"""All the code that does real I/O: the agent daemon, sockets, files, cgroups and processes.

`daemon/startup.py` builds an agent, and `daemon/driver.py` runs it. `folders` and
`network.local_client` import neither trio nor pydantic, so that commands start quickly.
"""
