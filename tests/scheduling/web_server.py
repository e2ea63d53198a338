"""A web server of files in memory, which counts its readers and can misbehave."""

import contextlib
import hashlib
import http.server
import re
import threading
from collections import Counter
from urllib.parse import unquote


class WebServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.reads, self.redirects = {}, Counter(), {}
        self.faults = {}
        """By name, what becomes of each read in turn: "cut" or "stall"."""
        self.has_etags = self.has_ranges = True
        self.secret = None
        self.refusals = []
        """The statuses that the next requests get."""
        self.changed_at = None
        """The Last-Modified of every file, and the Date of every reply."""
        self.is_closing = threading.Event()

    def put(self, name, content):
        self.files[name] = content
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, request, client_address):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, unquote(self.path[1:].partition("?")[0])
        if server.refusals:
            return self.send_error(server.refusals.pop())
        if moved := server.redirects.get(name):
            self.send_response(302)
            self.send_header("Location", moved)
            return self.end_headers()
        if server.secret != self.headers["Authorization"]:
            return self.send_error(401)
        if name not in server.files:
            return self.send_error(404)
        body = whole = server.files[name]
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if span and server.has_ranges:
            if not (body := whole[int(span[1]) : int(span[2] or len(whole)) + 1]):
                return self.send_error(416)
            self.send_response(206)
            last = int(span[1]) + len(body) - 1
            self.send_header("Content-Range", f"bytes {span[1]}-{last}/{len(whole)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", len(body))
        if server.changed_at:
            self.send_header("Last-Modified", self.date_time_string())
        if server.has_etags:
            self.send_header("ETag", f'"{hashlib.md5(whole).hexdigest()}"')
        self.end_headers()
        fault = None
        if not (span and span[2]):
            server.reads[name] += 1
            fault = server.faults[name].pop(0) if server.faults.get(name) else None
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            server.is_closing.wait(60)
        return None

    def date_time_string(self, timestamp=None):
        return super().date_time_string(self.server.changed_at)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with WebServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
