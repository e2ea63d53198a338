"""The Unix socket by which local users reach their agent.

Each side writes lines of JSON. The agent greets at once, so that a caller can tell a stalled
agent from a slow query. One request and one reply follow.

    {"version": 1, "name": "n1", "node": true, "in_tree": true}
    {"request": "GetStatus"}
    {"data": {...}}  or  {"error": "...", "bad_input": false}

The key "request" holds the tag of a request class, and the other keys are its fields. Requests
about jobs, leases and VMs contain bytes, which JSON can't carry. Such a request and its reply are
msgpack in base 64, inside `{"request": "Jobs", "body": "..."}` and `{"data": {"body": "..."}}`.
"""

VERSION = 1
