"""A name node that follows Hadoop's WebHDFS manual."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

FILES = {"/d/a b+c%é?": 250, "/d/empty": 0, "/d/sub/coded": 100, "/d/x": 10, "/d/y": 10}
BLOCK = 100


class NameNode(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        path, query = unquote(url.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        server.asked.append(query)
        if server.redirect:
            self._send(307, "", Location=server.redirect + self.path)
        elif server.reply:
            self._send(*server.reply)
        elif server.is_old and query["op"] in ("GETFILEBLOCKLOCATIONS", "LISTSTATUS_BATCH"):
            self._send(400, fault("IllegalArgumentException", 'Invalid value for parameter "op"'))
        elif not any(file == path or file.startswith(path.rstrip("/") + "/") for file in FILES):
            self._send(404, fault("FileNotFoundException", f"File does not exist: {path}"))
        elif query["op"] == "OPEN":
            self._send(200, content_of(path)[int(query["offset"]) :][: int(query["length"])])
        else:
            self._send(200, json.dumps(answer(path, query)))

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def fault(name, message=""):
    return json.dumps({"RemoteException": {"exception": name, "message": message}})


def status_of(path):
    coded = {"ecBit": True, "ecPolicy": "RS-6-3-1024k"} if path.endswith("coded") else {}
    kind = "FILE" if path in FILES else "DIRECTORY"
    return {
        "pathSuffix": path.rpartition("/")[2],
        "type": kind,
        "length": FILES.get(path, 0),
    } | coded


def answer(path, query):
    if query["op"] == "GETFILESTATUS":
        return {"FileStatus": status_of(path) | {"pathSuffix": ""}}
    if query["op"].startswith("LISTSTATUS"):
        folder = path.rstrip("/") + "/"
        names = sorted(
            {f.removeprefix(folder).split("/")[0] for f in FILES if f.startswith(folder)}
        )
        if query["op"] == "LISTSTATUS":
            return {"FileStatuses": {"FileStatus": [status_of(folder + name) for name in names]}}
        rest = [status_of(folder + name) for name in names if name > query.get("startAfter", "")]
        page = {"FileStatuses": {"FileStatus": rest[:2]}}
        return {"DirectoryListing": {"partialListing": page, "remainingEntries": len(rest[2:])}}
    start, end = int(query["offset"]), int(query["offset"]) + int(query["length"])
    spans = [(at, min(BLOCK, FILES[path] - at)) for at in range(start - start % BLOCK, end, BLOCK)]
    if query["op"] == "GET_BLOCK_LOCATIONS":
        nodes = [{"hostName": "dn1", "ipAddr": "10.0.0.1"}]
        blocks = [
            {"startOffset": at, "block": {"numBytes": n}, "locations": nodes} for at, n in spans
        ]
        return {"LocatedBlocks": {"locatedBlocks": blocks}}
    blocks = [
        {"offset": at, "length": n, "hosts": ["dn1"], "names": ["10.0.0.1:1"]} for at, n in spans
    ]
    return {"BlockLocations": {"BlockLocation": blocks}}


def content_of(path):
    return "".join(f"{at:09}," for at in range(0, FILES[path], 10))


@contextlib.contextmanager
def serving_hdfs(*, is_old=False, reply=None, redirect=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), NameNode) as server:
        server.is_old, server.reply, server.redirect, server.asked = is_old, reply, redirect, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
