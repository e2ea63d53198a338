"""The metadata server: it answers one HTTP request from a guest, about distances and data.

QEMU starts this module for each connection, which becomes its standard input. So the server runs as
the VM's user, inside the VM's lease, and asks the agent of whichever node the VM is on.

Never rename this module. Its name is on the command line of QEMU processes that outlive an upgrade.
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
    this_vm = {"name": os.environ["RACKBANK_VM"], "host": os.environ["RACKBANK_NODE"]}
    handlers = LocationHandlers(Path(os.environ["RACKBANK_CLUSTER"])).by_path()
    handlers["/api/v1/self"] = LocationHandler(lambda _: this_vm)
    if (handler := handlers.get(path)) is None:
        raise HttpError(404, f"there is no {quoted(path)}; {suggestion(path, handlers)}")
    return json_body(handler.handle(QueryParameters(query.encode("latin-1"), handler.parameters)))


class _Handler(BaseHTTPRequestHandler):
    """Serves GET. The base class refuses every other method."""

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
        """Logs nothing, since standard error is the guest's connection too."""


if __name__ == "__main__":
    with socket.socket(fileno=0) as connection, contextlib.suppress(OSError):
        _Handler(connection, ("", 0), None)  # type: ignore[arg-type]  # It has no server.
