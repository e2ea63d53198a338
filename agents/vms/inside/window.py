"""Answers one HTTP request from inside a VM, about distances and where data is.

The monitor starts it for each connection, which is its standard input. So it asks as the VM's user,
at the cost of the VM's lease, and of whichever node the VM is on.

This module's name is on the command line of monitors that outlive an upgrade, so it can't change.
"""

import contextlib
import os
import socket
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from rackbank.agents.web.locations import LocationHandler, LocationHandlers
from rackbank.agents.web.queries import HttpError, QueryParameters, error_status, json_body
from rackbank.common.errors import RackbankError, quoted, suggestion


def _reply_to(target: str) -> bytes:
    path, _, query = target.partition("?")
    own = {"name": os.environ["RACKBANK_VM"], "host": os.environ["RACKBANK_NODE"]}
    questions = LocationHandlers(Path(os.environ["RACKBANK_CLUSTER"])).by_path()
    questions["/api/v1/self"] = LocationHandler(lambda _: own)
    if (question := questions.get(path)) is None:
        raise HttpError(404, f"there is no {quoted(path)}; {suggestion(path, questions)}")
    return json_body(question.handle(QueryParameters(query.encode("latin-1"), question.parameters)))


class _Handler(BaseHTTPRequestHandler):
    """It has no other method than GET, so any other is refused."""

    timeout = 10

    def do_GET(self) -> None:
        try:
            status, body = 200, _reply_to(self.path)
        except RackbankError as error:
            status, body = error_status(error), json_body({"error": str(error)})
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Its standard error is the connection too."""


if __name__ == "__main__":
    with socket.socket(fileno=0) as connection, contextlib.suppress(OSError):
        _Handler(connection, ("", 0), None)  # type: ignore[arg-type]  # It has no server.
